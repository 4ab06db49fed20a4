//! Prints the report while it is being made.

use std::io::{self, Write};

use anyhow::Result;

use super::nodes::Overview;
use super::pods::{Counts, Finding, PodState};
use crate::commands::output::{Output, inert};

pub(super) struct Printer {
    output: Output,
    has_pods: bool,
}

impl Printer {
    pub(super) fn begin(output: Output, overview: &Overview) -> Result<Self> {
        if output.is_text() {
            write(&(inert(&overview.describe()) + "\n"))?;
        } else {
            // The object stays open for the pods.
            let object = serde_json::to_string(overview)?;
            let fields = object.strip_suffix('}').unwrap_or(&object);
            write(&format!("{fields},\n\"pods\": ["))?;
        }
        Ok(Self {
            output,
            has_pods: false,
        })
    }

    pub(super) fn pod(&mut self, finding: &Finding) -> Result<()> {
        let separator = if self.has_pods { "," } else { "" };
        self.has_pods = true;
        if !self.output.is_text() {
            return write(&format!("{separator}\n{}", serde_json::to_string(finding)?));
        }
        let place = finding.node.as_ref().map(|node| format!(" on {node}"));
        let pod = format!(
            "{}/{}{}",
            finding.namespace,
            finding.name,
            place.unwrap_or_default()
        );
        let state = match finding.state {
            PodState::HostRoot => Some(("host root", &finding.reason)),
            PodState::Unproven => Some(("unproven", &finding.reason)),
            PodState::Isolated | PodState::NotRunning => None,
        };
        let refusal = finding
            .refusal
            .as_ref()
            .map(|why| ("would be refused", why));
        for (verdict, why) in state.into_iter().chain(refusal) {
            let line = format!("{verdict:16}  {pod}: {why}");
            write(&(line.replace(char::is_control, " ") + "\n"))?;
        }
        Ok(())
    }

    pub(super) fn end(self, counts: &Counts) -> Result<()> {
        if !self.output.is_text() {
            return write(&format!(
                "],\n\"summary\": {}}}\n",
                serde_json::to_string(counts)?
            ));
        }
        let Counts {
            covered,
            isolated,
            host_root,
            unproven,
            not_running,
            would_be_refused,
        } = counts;
        let gap = if self.has_pods { "\n" } else { "" };
        write(&format!(
            "{gap}Covered pods: {covered}. {isolated} isolated, {host_root} host root, {unproven} \
             unproven, {not_running} not running; {would_be_refused} would be refused.\n"
        ))
    }
}

/// A reader that has left, such as `head`, does not change the exit code.
fn write(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
