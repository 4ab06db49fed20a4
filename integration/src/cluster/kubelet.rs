//! The process that stands in for a node's kubelet. It only stays connected to its endpoint.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{env, fs, thread};

const CONFIG: &str = "/etc/kubernetes/kubelet.yaml";
/// HTTP/2's greeting, and an empty SETTINGS frame.
const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const GOAWAY: u8 = 7;

/// Must be called early in `main` of a program that starts stand-in nodes. It does not return in
/// a process that was started under the kubelet's name.
pub fn take_over_if_kubelet() {
    if env::args()
        .next()
        .is_none_or(|name| !name.ends_with("/kubelet"))
    {
        return;
    }
    // A kubelet reads its configuration only once.
    let config = fs::read_to_string(CONFIG).expect("the node has this file");
    let mut words = config.split([' ', '"', '\n']);
    let socket = words.find_map(|word| word.strip_prefix("unix://"));
    loop {
        let _ = stay_connected(socket.expect("the file names an endpoint"));
        thread::sleep(Duration::from_millis(200));
    }
}

fn stay_connected(socket: &str) -> io::Result<()> {
    let mut stream = UnixStream::connect(socket)?;
    stream.write_all(GREETING)?;
    loop {
        let mut head = [0; 9];
        stream.read_exact(&mut head)?;
        let [high, middle, low, kind, ..] = head;
        if kind == GOAWAY {
            return Ok(());
        }
        let length = u32::from_be_bytes([0, high, middle, low]);
        io::copy(&mut (&stream).take(length.into()), &mut io::sink())?;
    }
}
