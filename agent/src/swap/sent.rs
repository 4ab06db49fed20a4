//! What a create or an update says of memory and swap.

use super::{SWAP_MAX, Swap, SwapControl, SwapFacts};
use crate::Refusal;
use crate::pods::ContainerFacts;
use crate::quantity::parse_bytes;

#[derive(Clone, Copy, Default)]
pub struct Sent<'a> {
    pub memory_limit: Option<u64>,
    /// CRI's own field, which counts memory and swap together. 0 is none, and -1 is no limit.
    pub memory_and_swap: i64,
    /// The value of `memory.swap.max` in `unified`, which wins over that field.
    pub swap_max: Option<&'a str>,
    /// From `cri-shim/memory-request`.
    pub memory_request: Option<u64>,
}

impl Sent<'_> {
    fn swap(self, memory_limit: Option<u64>) -> Result<Option<u64>, Refusal> {
        let Some(text) = self.swap_max.map(str::trim) else {
            let both = u64::try_from(self.memory_and_swap).ok().zip(memory_limit);
            let unlimited = (self.memory_and_swap == -1).then_some(Swap::UNLIMITED);
            return Ok(unlimited.or(both.and_then(|(both, limit)| both.checked_sub(limit))));
        };
        let bytes = match text.strip_suffix(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']) {
            _ if text == "max" => Ok(Swap::UNLIMITED),
            // The kernel's own suffixes are binary.
            Some(_) => parse_bytes(&format!("{}i", text.to_uppercase())),
            None => text.parse().or_else(|_| parse_bytes(text)),
        };
        bytes
            .map(Some)
            .map_err(|error| Refusal::invalid_argument(format!("{SWAP_MAX}: {error}")))
    }
}

impl SwapFacts {
    /// Adds what a create or an update tells. What it does not tell stays as it was.
    pub fn learn(
        &mut self,
        sent: Sent<'_>,
        manifest: Option<&ContainerFacts>,
        control: SwapControl,
    ) -> Result<(), Refusal> {
        self.memory_limit = sent.memory_limit.or(self.memory_limit);
        self.sent = sent.swap(self.memory_limit)?.or(self.sent);
        if control != SwapControl::V2 && sent.swap_max.is_some() {
            // The runtime would refuse the key, so it goes, and with it what it granted.
            self.ceiling = Some(0);
        }
        if let Some(manifest) = manifest {
            self.memory_request = Some(manifest.memory_request);
            self.own_memory_limit = manifest.memory_limit;
            self.request_from_api_server = true;
        } else if !self.request_from_api_server {
            self.memory_request = sent.memory_request.or(self.memory_request);
            self.own_memory_limit = self.memory_limit;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubelets_swap_is_read_from_either_field() {
        for (swap_max, limit, memory_and_swap, expected) in [
            (None, Some(100), 0, None),
            (None, None, 0, None),
            (None, Some(100), 100, Some(0)),
            (None, Some(100), 130, Some(30)),
            (None, Some(100), -1, Some(Swap::UNLIMITED)),
            (Some("7"), Some(100), 130, Some(7)),
            (Some("2m"), None, 0, Some(2 << 20)),
            (Some("max"), None, 0, Some(Swap::UNLIMITED)),
        ] {
            let sent = Sent {
                swap_max,
                memory_and_swap,
                ..Sent::default()
            };
            assert_eq!(
                sent.swap(limit),
                Ok(expected),
                "{swap_max:?} {memory_and_swap}"
            );
        }
    }
}
