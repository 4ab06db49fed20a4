//! Clients whose `:authority` is the socket's path. h2 cannot send one, so frames are made by hand.

use std::path::Path;

use loona_hpack::Encoder;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::rig::{MARK, Rig, framed, soon};

const DATA: u8 = 0x0;
const HEADERS: u8 = 0x1;
const RESET: u8 = 0x3;
const SETTINGS: u8 = 0x4;

struct OldClient {
    stream: UnixStream,
    encoder: Encoder<'static>,
}

impl OldClient {
    async fn connect(socket: &Path) -> Self {
        let mut stream = UnixStream::connect(socket).await.unwrap();
        stream
            .write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            .await
            .unwrap();
        let mut client = Self {
            stream,
            encoder: Encoder::new(),
        };
        client.write(SETTINGS, 0, 0, b"").await;
        client
    }

    async fn write(&mut self, kind: u8, flags: u8, id: u8, payload: &[u8]) {
        let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
        let frame = [&length[1..], &[kind, flags, 0, 0, 0, id], payload].concat();
        self.stream.write_all(&frame).await.unwrap();
    }

    async fn call(&mut self, id: u8, authority: &str) {
        let headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", "/runtime.v1.RuntimeService/Version"),
            (":authority", authority),
            (MARK, "kept"),
        ];
        let block = self
            .encoder
            .encode(headers.map(|(k, v)| (k.as_bytes(), v.as_bytes())));
        self.write(HEADERS, 0x4, id, &block).await;
        self.write(DATA, 0x1, id, &framed(b"ping")).await;
    }

    /// The next reply's data; `None` for a reset.
    async fn reply(&mut self) -> Option<Vec<u8>> {
        loop {
            let mut head = [0; 9];
            soon(self.stream.read_exact(&mut head)).await.unwrap();
            let mut payload = vec![0; u16::from_be_bytes([head[1], head[2]]).into()];
            self.stream.read_exact(&mut payload).await.unwrap();
            match head[3] {
                DATA => return Some(payload),
                RESET => return None,
                _ => {}
            }
        }
    }
}

#[tokio::test]
async fn a_path_as_authority_works_where_stock_h2_resets_it() {
    let mut rig = Rig::start("").await;
    for authority in [
        "/run/cri-shim/cri-shim.sock",
        "run%2Fcri-shim%2Fcri-shim.sock",
    ] {
        let mut direct = OldClient::connect(&rig.path("runtime.sock")).await;
        direct.call(1, authority).await;
        assert_eq!(direct.reply().await, None);

        let mut client = OldClient::connect(&rig.path("shim.sock")).await;
        for id in [1, 3, 5] {
            client.call(id, authority).await;
            let mut arrival = rig.arrival().await;
            assert_eq!(arrival.request.headers()[MARK], "kept");
            assert_eq!(arrival.message().await, b"ping");
            arrival.succeed(&[id]);
            assert_eq!(client.reply().await.unwrap(), framed(&[id]));
        }
    }
}
