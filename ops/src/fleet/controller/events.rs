//! Events on the release's DaemonSet. Each is sent once for each set of values.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};

use super::Sighting;
use crate::fleet::standing::Standing;
use crate::fleet::values::Release;

/// A fault of every node would otherwise be thousands of Events.
const MOST_OF_A_REASON: usize = 20;
/// A restart of the kubelet is no news.
const UNFIT_FOR: Duration = Duration::from_secs(15);
/// The API server takes no longer note in an Event.
const LONGEST_MESSAGE: usize = 1024;
const COMPLETE: &str = "RolloutComplete";

#[derive(Default)]
pub(super) struct Reporter {
    values_id: String,
    /// The subjects that have had an Event, by its reason.
    sent: HashMap<&'static str, HashSet<String>>,
}

struct News {
    reason: &'static str,
    subject: String,
    message: String,
}

impl Reporter {
    pub(super) async fn report(
        &mut self,
        client: &Client,
        release: &Release,
        daemon_set_uid: Option<String>,
        nodes: &[Sighting<'_>],
        halts: &[Vec<&str>],
    ) -> Result<()> {
        if self.values_id != release.values_id {
            self.values_id.clone_from(&release.values_id);
            self.sent.clear();
        }
        let of_nodes = nodes.iter().filter_map(|seen| news_of_node(seen, release));
        let of_halts = halts.iter().map(|names| news_of_halt(names, nodes));
        for news in of_halts.chain(of_nodes).chain(news_of_completion(nodes)) {
            let sent = self.sent.entry(news.reason).or_default();
            if sent.len() >= MOST_OF_A_REASON || sent.contains(&news.subject) {
                continue;
            }
            println!("{}: {}", news.reason, news.message);
            let events = Api::namespaced(client.clone(), &release.namespace);
            let event = news.to_event(release, daemon_set_uid.clone());
            events
                .create(&PostParams::default(), &event)
                .await
                .context("cannot send an Event")?;
            sent.insert(news.subject);
        }
        Ok(())
    }
}

fn news_of_node(seen: &Sighting<'_>, release: &Release) -> Option<News> {
    let is_overdue = seen.unchanged_for.as_secs() >= release.values.rollout.timeout_seconds;
    let reason = match seen.standing {
        Standing::Failed => "NodeFailed",
        Standing::Unfit if seen.unchanged_for > UNFIT_FOR => "NodeUnfit",
        Standing::Unsupported => "NodeUnsupported",
        Standing::Foreign => "NodeOwnedElsewhere",
        Standing::Lagging | Standing::Working | Standing::Down if is_overdue => "NodeLagging",
        _ => return None,
    };
    let name = &seen.node.name;
    Some(News {
        reason,
        subject: name.clone(),
        message: format!("node {name}: {}", seen.standing.reason(seen.node)),
    })
}

fn news_of_halt(names: &[&str], nodes: &[Sighting<'_>]) -> News {
    let first = nodes
        .iter()
        .find(|seen| names.first() == Some(&seen.node.name.as_str()));
    let why = first
        .map(|seen| seen.standing.reason(seen.node))
        .unwrap_or_default();
    let subject = names.join(", ");
    News {
        reason: "RolloutHalted",
        message: format!(
            "the rollout has stopped at {subject}. Correct the values, or name a node that is \
             itself at fault in rollout.faultyNodes. {why}"
        ),
        subject,
    }
}

fn news_of_completion(nodes: &[Sighting<'_>]) -> Option<News> {
    let ready = nodes
        .iter()
        .filter(|seen| seen.standing == Standing::Ready)
        .count();
    (ready > 0 && nodes.iter().all(|seen| seen.standing.is_settled())).then(|| News {
        reason: COMPLETE,
        subject: String::new(),
        message: format!("all {ready} nodes are as the values want them"),
    })
}

impl News {
    fn to_event(&self, release: &Release, daemon_set_uid: Option<String>) -> Event {
        let now = Time(Timestamp::now());
        let kind = if self.reason == COMPLETE {
            "Normal"
        } else {
            "Warning"
        };
        let message = &self.message[..self.message.floor_char_boundary(LONGEST_MESSAGE)];
        Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", release.name)),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("apps/v1".into()),
                kind: Some("DaemonSet".into()),
                namespace: Some(release.namespace.clone()),
                name: Some(release.name.clone()),
                uid: daemon_set_uid,
                ..ObjectReference::default()
            },
            type_: Some(kind.into()),
            reason: Some(self.reason.into()),
            message: Some(message.into()),
            source: Some(EventSource {
                component: Some("cri-shim".into()),
                host: None,
            }),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            count: Some(1),
            ..Event::default()
        }
    }
}
