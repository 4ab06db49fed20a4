//! A plain-HTTP image registry that serves `busybox` and `pause`, and fails on demand.
//!
//! The repository's name chooses the fault, so one registry serves all tests of a node at once.
//! A client that speaks TLS gets an untrusted certificate.

pub mod layered;
pub mod stand_ins;
mod tls;

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::image::{Blob, Image};

/// The secret in the query of the URL that [`Fault::SignedRedirect`] redirects to.
pub const SIGNATURE: &str = "5ec2e75ec2e75ec2e75ec2e75ec2e7";

/// By repository.
static PRODUCTS: OnceLock<HashMap<&str, Image>> = OnceLock::new();

/// A way for a pull to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Every request gets this HTTP status.
    Status(u16),
    /// The image exists only for another architecture.
    WrongPlatform,
    /// The layer does not match its digest.
    CorruptLayer,
    /// Blobs redirect to a signed URL, whose server hangs up.
    SignedRedirect,
    /// The layer stops arriving halfway, and the connection stays open.
    Stall,
    /// Every request needs a login, and each login is refused with its own text in the status line.
    EchoedLogin,
}

impl Fault {
    /// The repository that fails in this way, under any tag.
    pub fn repository(self) -> String {
        match self {
            Self::Status(code) => format!("status/{code}"),
            Self::WrongPlatform => "foreign".into(),
            Self::CorruptLayer => "damaged".into(),
            Self::SignedRedirect => "redirected".into(),
            Self::Stall => "stalled".into(),
            Self::EchoedLogin => "indiscreet".into(),
        }
    }

    fn of(repository: &str) -> Option<Self> {
        if let Some(code) = repository.strip_prefix("status/") {
            return code.parse().ok().map(Self::Status);
        }
        [
            Self::WrongPlatform,
            Self::CorruptLayer,
            Self::SignedRedirect,
            Self::Stall,
            Self::EchoedLogin,
        ]
        .into_iter()
        .find(|fault| fault.repository() == repository)
    }
}

/// A running registry. It stops listening when dropped.
pub struct Registry {
    address: SocketAddr,
    stopped: Arc<AtomicBool>,
}

impl Registry {
    /// Listens on a free loopback port of this thread's network namespace.
    pub fn start() -> Result<Self> {
        Self::serve(TcpListener::bind("127.0.0.1:0")?)
    }

    /// Serves on `listener`, which may belong to another network namespace.
    pub fn serve(listener: TcpListener) -> Result<Self> {
        let images = Images::shared()?;
        let stopped = Arc::new(AtomicBool::new(false));
        let registry = Self {
            address: listener.local_addr()?,
            stopped: stopped.clone(),
        };
        // Polled, since the owner may be unable to reach the listener to wake it.
        listener.set_nonblocking(true)?;
        thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                match listener.accept() {
                    Ok((stream, _)) => drop(thread::spawn(move || answer(stream, images))),
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        });
        Ok(registry)
    }

    /// Makes every registry of this process serve these images, each as the repository named with it.
    pub fn publish_products(images: impl IntoIterator<Item = (&'static str, Image)>) {
        PRODUCTS.get_or_init(|| images.into_iter().collect());
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::Relaxed);
    }
}

struct Images {
    busybox: Image,
    pause: Image,
    /// Behind every fault. No pull of it succeeds, so no runtime has its layer cached.
    faulty: Image,
    /// Apart, since containerd resumes a damaged download for any image with that layer.
    damaged: Image,
}

impl Images {
    fn shared() -> Result<&'static Self> {
        static IMAGES: OnceLock<Images> = OnceLock::new();
        if let Some(images) = IMAGES.get() {
            return Ok(images);
        }
        let images = Self {
            busybox: Image::busybox()?,
            pause: Image::pause()?,
            faulty: Image::variant("faulty")?,
            damaged: Image::variant("damaged")?,
        };
        Ok(IMAGES.get_or_init(|| images))
    }
}

/// Answers one request, then closes the connection.
fn answer(stream: TcpStream, images: &Images) -> io::Result<()> {
    if tls::is_wanted(&stream)? {
        return tls::present_certificate(stream);
    }
    let head: Vec<String> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let mut words = head.first().map_or("", String::as_str).split(' ');
    let (method, target) = (words.next(), words.next().unwrap_or_default());
    let mut reply = Reply {
        stream,
        with_body: method != Some("HEAD"),
    };
    let path = target.split('?').next().unwrap_or_default();
    let Some(path) = path.strip_prefix("/v2/") else {
        return Ok(()); // The signed URL's server, which hangs up.
    };
    let Some((repository, wanted)) = path
        .rsplit_once("/manifests/")
        .or_else(|| path.rsplit_once("/blobs/"))
    else {
        return reply.empty(if path.is_empty() { 200 } else { 404 }, "");
    };

    if let Some(names) = repository.strip_prefix(layered::PREFIX) {
        return layered::answer(&mut reply, &images.busybox, names, wanted)
            .map_err(io::Error::other);
    }
    let fault = Fault::of(repository);
    let stand_in = stand_ins::image(repository).map_err(io::Error::other)?;
    let image = match (repository, fault) {
        (_, Some(Fault::Status(code))) => return reply.empty(code, ""),
        (_, Some(Fault::EchoedLogin)) => return reply.refuse_login(&head),
        (_, Some(Fault::CorruptLayer)) => &images.damaged,
        (_, Some(_)) => &images.faulty,
        ("busybox", None) => &images.busybox,
        ("pause", None) => &images.pause,
        _ if let Some(image) = PRODUCTS.get().and_then(|all| all.get(repository)) => image,
        _ if let Some(image) = &stand_in => image,
        _ => return reply.empty(404, ""),
    };
    let foreign_index = image.index_for("s390x");
    let blob = match (wanted.starts_with("sha256:"), fault) {
        (false, Some(Fault::WrongPlatform)) => Some(&foreign_index),
        (false, _) => Some(&image.manifest),
        (true, _) => {
            (image.blobs().into_iter().chain([&foreign_index])).find(|blob| blob.digest == wanted)
        }
    };
    let Some(blob) = blob else {
        return reply.empty(404, "");
    };

    match fault.filter(|_| blob.digest == image.layer.digest) {
        Some(Fault::CorruptLayer) => {
            let mut damaged = blob.bytes.clone();
            damaged[blob.bytes.len() / 2] ^= 1;
            reply.blob(blob, &damaged)
        }
        Some(Fault::SignedRedirect) => {
            let server = reply.stream.local_addr()?;
            let url = format!("http://{server}/storage/layer?X-Amz-Signature={SIGNATURE}");
            reply.empty(307, &format!("Location: {url}\r\n"))
        }
        Some(Fault::Stall) => {
            reply.blob(blob, &blob.bytes[..blob.bytes.len() / 2])?;
            io::copy(&mut reply.stream, &mut io::sink()).map(drop)
        }
        _ => reply.blob(blob, &blob.bytes),
    }
}

struct Reply {
    stream: TcpStream,
    with_body: bool,
}

impl Reply {
    fn empty(&mut self, status: u16, headers: &str) -> io::Result<()> {
        self.head(status, headers, 0)
    }

    fn refuse_login(&mut self, request: &[String]) -> io::Result<()> {
        let mut headers = request.iter();
        match headers.find_map(|line| line.strip_prefix("Authorization: Basic ")) {
            None => self.empty(401, "WWW-Authenticate: Basic realm=\"test\"\r\n"),
            Some(login) => write!(
                self.stream,
                "HTTP/1.1 403 No entry for {login}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            ),
        }
    }

    /// Announces `blob` and sends `body`, which differs from it under a fault.
    fn blob(&mut self, blob: &Blob, body: &[u8]) -> io::Result<()> {
        let headers = format!(
            "Content-Type: {}\r\nDocker-Content-Digest: {}\r\n",
            blob.media_type, blob.digest
        );
        self.head(200, &headers, blob.bytes.len())?;
        self.stream
            .write_all(if self.with_body { body } else { &[] })
    }

    fn head(&mut self, status: u16, headers: &str, length: usize) -> io::Result<()> {
        // Runtimes copy the reason phrase into their errors.
        let status = http::StatusCode::from_u16(status).map_err(io::Error::other)?;
        let head = format!(
            "HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
        );
        self.stream.write_all(head.as_bytes())
    }
}
