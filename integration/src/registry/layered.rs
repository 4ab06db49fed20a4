//! Images of several layers, whose names say how each layer arrives.
//!
//! `layers/a4-b2stall` has the layers `a` of 4 MiB and `b` of 2 MiB. A layer is the same in every
//! image that names it. With `stall` it stops halfway, and with `slow` it comes at 1 MiB a second.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Reply;
use crate::image::{Blob, Image, add_file};

pub const PREFIX: &str = "layers/";
const MIB: usize = 1 << 20;

/// The bytes of a layer that is named with this many mebibytes.
pub fn size(mebibytes: u64) -> u64 {
    mebibytes << 20
}

fn layer(name: &str) -> Result<Arc<Blob>> {
    static BUILT: Mutex<BTreeMap<String, Arc<Blob>>> = Mutex::new(BTreeMap::new());
    let name = name.trim_end_matches("stall").trim_end_matches("slow");
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains_key(name) {
        let mebibytes: usize = name.trim_start_matches(char::is_alphabetic).parse()?;
        let mut tar = tar::Builder::new(Vec::new());
        // A header and the two closing blocks make up the rest.
        add_file(&mut tar, name, 0o644, &vec![1; mebibytes * MIB - 1536])?;
        built.insert(
            name.into(),
            Arc::new(Blob::new(
                "application/vnd.oci.image.layer.v1.tar",
                tar.into_inner()?,
            )),
        );
    }
    built.get(name).cloned().context("it was just built")
}

pub(super) fn answer(reply: &mut Reply, template: &Image, names: &str, wanted: &str) -> Result<()> {
    let layers = names.split('-').map(layer).collect::<Result<Vec<_>>>()?;
    let [mut config, mut manifest] = [&template.config, &template.manifest]
        .map(|blob| serde_json::from_slice::<Value>(&blob.bytes).unwrap_or_default());
    config["rootfs"]["diff_ids"] = layers.iter().map(|layer| json!(layer.digest)).collect();
    let config = Blob::json(template.config.media_type, &config);
    manifest["config"] = config.descriptor();
    manifest["layers"] = layers.iter().map(|layer| layer.descriptor()).collect();
    let manifest = Blob::json(template.manifest.media_type, &manifest);

    let Some((name, layer)) = names
        .split('-')
        .zip(&layers)
        .find(|(_, layer)| layer.digest == wanted)
    else {
        let blob = if wanted == config.digest {
            &config
        } else {
            &manifest
        };
        return Ok(reply.blob(blob, &blob.bytes)?);
    };
    if name.ends_with("stall") {
        reply.blob(layer, &layer.bytes[..layer.bytes.len() / 2])?;
        io::copy(&mut reply.stream, &mut io::sink())?;
    } else if name.ends_with("slow") {
        reply.blob(layer, &[])?;
        for piece in layer.bytes.chunks(MIB / 4) {
            reply.stream.write_all(piece)?;
            std::thread::sleep(Duration::from_millis(250));
        }
    } else {
        reply.blob(layer, &layer.bytes)?;
    }
    Ok(())
}
