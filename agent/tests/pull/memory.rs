//! Back-off, one text for a round of credentials, and the history.

use std::time::{Duration, Instant, SystemTime};

use cri_shim_agent::pull::{Attempt, Attempts, Credentials, History};

use crate::explain;

const IMAGE: &str = "r.example/a:1";

/// A node's attempts, and its clock.
struct Node(Attempts, Instant);

impl Node {
    fn new() -> Self {
        Self(Attempts::default(), Instant::now())
    }

    fn wait(&mut self, seconds: u64) {
        self.1 += Duration::from_secs(seconds);
    }

    fn begin(&self, pod: &str, password: &str) -> Attempt {
        let credentials = Credentials {
            password,
            ..Credentials::default()
        };
        self.0.begin(pod, IMAGE, &credentials, self.1)
    }

    fn fail(&mut self, pod: &str, password: &str, message: &str) -> String {
        let attempt = self.begin(pod, password);
        self.0.failed(attempt, explain(IMAGE, message), self.1).text
    }

    fn back_off(&self, pod: &str, password: &str) -> Option<String> {
        self.0.back_off(self.begin(pod, password))
    }

    /// Fails a pull, and waits until the next may go.
    fn delay_after_failure(&mut self, password: &str) -> u64 {
        self.fail("pod", password, "denied");
        let start = self.1;
        while self.back_off("pod", password).is_some() {
            self.wait(1);
        }
        (self.1 - start).as_secs()
    }
}

#[test]
fn the_delay_doubles_until_success_other_credentials_or_a_long_pause() {
    let mut node = Node::new();
    let delays = [(); 7].map(|()| node.delay_after_failure("a"));
    assert_eq!(delays, [10, 20, 40, 80, 160, 300, 300]);
    assert_eq!([(); 2].map(|()| node.delay_after_failure("b")), [10, 20]);
    node.0.succeeded(node.begin("pod", "b"));
    assert_eq!([(); 2].map(|()| node.delay_after_failure("b")), [10, 20]);
    node.wait(600);
    assert_eq!(node.delay_after_failure("b"), 10);
}

#[test]
fn pulls_side_by_side_count_once() {
    let mut node = Node::new();
    for attempt in [node.begin("pod", ""), node.begin("pod", "")] {
        node.wait(1);
        node.0.failed(attempt, explain(IMAGE, "denied"), node.1);
    }
    node.wait(10);
    assert_eq!(node.back_off("pod", ""), None);
}

#[test]
fn a_withheld_pull_keeps_its_cause_and_holds_back_no_other() {
    let mut node = Node::new();
    let text = node.fail("pod", "a", "denied");
    let preamble = format!("Back-off pulling image \"{IMAGE}\"");
    assert_eq!(
        node.back_off("pod", "a"),
        Some(format!("{preamble}: {text}"))
    );
    assert_eq!(node.back_off("pod", "b"), None);
    assert_eq!(node.back_off("other", "a"), None);
    let other_image = node.0.begin("pod", "b", &Credentials::default(), node.1);
    assert_eq!(node.0.back_off(other_image), None);

    node.fail("pod", "a", "odd");
    let expected = format!("{preamble}: ErrImagePull: odd");
    assert_eq!(node.back_off("pod", "a"), Some(expected));
}

#[test]
fn a_round_of_credentials_gets_one_text_while_the_cause_is_the_same() {
    let mut node = Node::new();
    let first = node.fail("pod", "a", "denied: request 1");
    assert_eq!(node.fail("pod", "b", "unauthorized: request 2"), first);
    // The kubelet pulls without credentials only when it has none.
    assert!(node.fail("pod", "", "denied: request 3").ends_with('3'));
    assert!(node.fail("other", "b", "denied: request 4").ends_with('4'));
    node.wait(10);
    assert!(node.fail("pod", "a", "denied: request 5").ends_with('5'));
    assert!(node.fail("pod", "b", "manifest unknown: 6").ends_with('6'));
}

#[test]
fn the_oldest_pod_is_forgotten_first() {
    let mut node = Node::new();
    for pod in 0..=1024 {
        node.fail(&pod.to_string(), "", "");
        node.1 += Duration::from_millis(1);
    }
    assert!(node.back_off("0", "").is_none() && node.back_off("1", "").is_some());
}

#[test]
fn the_history_counts_every_failure_and_keeps_the_latest_images() {
    let mut history = History::default();
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(86_400);
    for image in 0..200 {
        history.failed(&explain(&image.to_string(), "odd"), time);
    }
    history.failed(&explain("100", "denied"), time);
    let counts = [("Unauthorized".into(), 1), ("Unknown".into(), 200)];
    assert_eq!(history.failures_by_cause, counts.into());
    assert_eq!(history.images.len(), 128);
    let last = &history.images[0];
    assert_eq!(
        (&*last.image, &*last.cause, &*last.time, last.count),
        ("100", "Unauthorized", "1970-01-02T00:00:00Z", 2)
    );
}
