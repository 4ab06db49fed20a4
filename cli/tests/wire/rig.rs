//! A shim process, with a test's hands on both of its sides.

use std::collections::HashMap;
use std::fs;
use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use cri_shim_proto::Message;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Request, Response};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tonic::Status;

/// Tells the test's calls from those that the shim makes on its own.
pub(crate) const MARK: &str = "x-from-test";
const LARGE: u32 = 1 << 30;

/// Turns a hang into a failure. It is far above any honest wait.
pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future)
        .await
        .expect("it never happened")
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

/// Fails where only the pass that runs every minute would have done it.
pub(crate) async fn promptly(condition: impl FnMut() -> bool) {
    let waited = tokio::time::timeout(Duration::from_secs(30), until(condition));
    waited.await.expect("it was left to a later pass");
}

pub(crate) fn framed(message: &[u8]) -> Bytes {
    let length = u32::try_from(message.len()).unwrap().to_be_bytes();
    [&[0], &length[..], message].concat().into()
}

pub(crate) fn status_headers(status: &Status) -> HeaderMap {
    let mut headers = HeaderMap::new();
    status.add_header(&mut headers).unwrap();
    headers
}

pub(crate) async fn read_all(body: &mut RecvStream) -> Result<Vec<u8>, h2::Error> {
    let mut bytes = Vec::new();
    while let Some(data) = soon(body.data()).await {
        let data = data?;
        body.flow_control().release_capacity(data.len())?;
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

/// A call as the runtime receives it.
pub(crate) struct Arrival {
    pub(crate) request: Request<RecvStream>,
    pub(crate) respond: SendResponse<Bytes>,
}

impl Arrival {
    pub(crate) async fn message(&mut self) -> Vec<u8> {
        read_all(self.request.body_mut())
            .await
            .unwrap()
            .split_off(5)
    }

    pub(crate) fn open_reply(&mut self) -> SendStream<Bytes> {
        let head = Response::builder().header("content-type", "application/grpc");
        self.respond
            .send_response(head.body(()).unwrap(), false)
            .unwrap()
    }

    pub(crate) fn succeed(mut self, message: &[u8]) {
        let mut reply = self.open_reply();
        reply.send_data(framed(message), false).unwrap();
        reply
            .send_trailers(status_headers(&Status::ok("")))
            .unwrap();
    }

    pub(crate) fn fail(mut self, status: Status) {
        self.respond
            .send_response(status.into_http(), true)
            .unwrap();
    }
}

/// The message of a success, or the status of a failure.
pub(crate) async fn outcome(response: ResponseFuture) -> Result<Vec<u8>, Status> {
    let (head, mut body) = soon(response).await.unwrap().into_parts();
    let mut bytes = read_all(&mut body).await.unwrap();
    let trailers = body.trailers().await.unwrap().unwrap_or(head.headers);
    let status = Status::from_header_map(&trailers).expect("no status");
    if status.code() == tonic::Code::Ok {
        Ok(bytes.split_off(5))
    } else {
        Err(status)
    }
}

#[derive(Clone)]
pub(crate) struct Caller(SendRequest<Bytes>);

impl Caller {
    pub(crate) async fn connect(socket: &Path) -> Self {
        let stream = UnixStream::connect(socket).await.unwrap();
        let mut builder = h2::client::Builder::new();
        builder
            .max_header_list_size(16 << 20)
            .initial_connection_window_size(LARGE);
        let (sender, connection) = builder.handshake(stream).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    pub(crate) async fn open(
        &self,
        path: &str,
        headers: HeaderMap,
    ) -> (ResponseFuture, SendStream<Bytes>) {
        let mut request = Request::post(format!("http://localhost{path}"))
            .body(())
            .unwrap();
        *request.headers_mut() = headers;
        request.headers_mut().insert(MARK, 1.into());
        self.0
            .clone()
            .ready()
            .await
            .unwrap()
            .send_request(request, false)
            .unwrap()
    }

    pub(crate) async fn send_body(&self, path: &str, body: Bytes) -> ResponseFuture {
        let (response, mut stream) = self.open(path, HeaderMap::new()).await;
        stream.send_data(body, true).unwrap();
        response
    }

    pub(crate) async fn send(&self, path: &str, message: &[u8]) -> ResponseFuture {
        self.send_body(path, framed(message)).await
    }
}

/// What the runtime and plugins say to the shim's own questions.
#[derive(Default)]
struct Script {
    /// By method; any other gets Unimplemented.
    answers: HashMap<String, Answerer>,
    asked: Vec<String>,
}

/// From a request to its answer; `None` for one that never comes.
type Answerer = Arc<dyn Fn(&[u8]) -> Option<Result<Vec<u8>, Status>> + Send + Sync>;
type SharedScript = Arc<Mutex<Script>>;

pub(crate) struct Rig {
    pub(crate) shim: Child,
    dir: TempDir,
    script: SharedScript,
    runtime: Option<(JoinHandle<()>, mpsc::UnboundedReceiver<Arrival>)>,
}

impl Rig {
    /// `config` is added to a file that already names the sockets and directories.
    pub(crate) async fn start(config: &str) -> Self {
        let mut rig = Self::without_runtime(config).await;
        rig.start_runtime();
        rig
    }

    pub(crate) async fn without_runtime(config: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        write_config(dir.path(), config);
        let shim = serve_command(dir.path()).spawn().unwrap();
        let rig = Self {
            shim,
            dir,
            script: SharedScript::default(),
            runtime: None,
        };
        rig.serving().await;
        rig
    }

    /// The socket is there before the shim has finished starting; its first byte comes after.
    async fn serving(&self) {
        let socket = self.path("shim.sock");
        until(|| std::os::unix::net::UnixStream::connect(&socket).is_ok()).await;
        let mut stream = UnixStream::connect(socket).await.unwrap();
        soon(stream.read_u8()).await.unwrap();
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) async fn caller(&self) -> Caller {
        Caller::connect(&self.path("shim.sock")).await
    }

    pub(crate) async fn kill_and_restart_shim(&mut self) {
        self.restart_shim_as(&mut serve_command(self.dir.path()))
            .await;
    }

    pub(crate) async fn restart_shim_as(&mut self, command: &mut Command) {
        self.shim.kill().unwrap();
        self.shim.wait().unwrap();
        self.shim = command.spawn().unwrap();
        self.serving().await;
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.shim.id().try_into().unwrap()), signal).unwrap();
    }

    /// Returns once the shim has accepted or rejected the new file.
    pub(crate) async fn reload(&self, config: &str) {
        write_config(self.dir.path(), config);
        let verdicts = || {
            let log = self.log();
            log.matches("reloaded the").count() + log.matches("stays in force").count()
        };
        let before = verdicts();
        self.signal(Signal::SIGHUP);
        until(|| verdicts() > before).await;
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// The output of `cri-shim status`, which may ask this thread's runtime.
    pub(crate) async fn try_status(&self, format: &str) -> Output {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_cri-shim"));
        command
            .args(["status", "-o", format, "--config"])
            .arg(self.path("config.toml"));
        command.output().await.unwrap()
    }

    pub(crate) async fn status(&self, format: &str) -> String {
        let output = self.try_status(format).await;
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) async fn shim_exit(&mut self) -> ExitStatus {
        until(|| self.shim.try_wait().unwrap().is_some()).await;
        self.shim.wait().unwrap()
    }

    pub(crate) fn answer(&self, method: &str, message: &impl Message) {
        let message = message.encode_to_vec();
        self.answer_with(method, move |_| Some(Ok(message.clone())));
    }

    /// Where `answer` gives `None`, the runtime hangs.
    pub(crate) fn answer_with(
        &self,
        method: &str,
        answer: impl Fn(&[u8]) -> Option<Result<Vec<u8>, Status>> + Send + Sync + 'static,
    ) {
        let answers = &mut self.script.lock().unwrap().answers;
        answers.insert(method.into(), Arc::new(answer));
    }

    /// How often the shim has called this method on its own.
    pub(crate) fn times_asked(&self, method: &str) -> usize {
        let asked = &self.script.lock().unwrap().asked;
        asked.iter().filter(|asked| *asked == method).count()
    }

    pub(crate) fn start_runtime(&mut self) {
        self.runtime = Some(self.serve("runtime.sock"));
    }

    /// It gives the same answers as the runtime, until the test ends.
    pub(crate) fn start_plugin(&self, socket: &str) {
        self.serve(socket);
    }

    fn serve(&self, socket: &str) -> (JoinHandle<()>, mpsc::UnboundedReceiver<Arrival>) {
        let listener = UnixListener::bind(self.path(socket)).unwrap();
        let (sender, arrivals) = mpsc::unbounded_channel();
        let script = Arc::clone(&self.script);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(serve_connection(
                    stream,
                    Arc::clone(&script),
                    sender.clone(),
                ));
            }
        });
        (task, arrivals)
    }

    /// Drops the runtime's connections without a goodbye.
    pub(crate) async fn crash_runtime(&mut self) {
        let (task, mut arrivals) = self.runtime.take().unwrap();
        task.abort();
        assert!(
            soon(arrivals.recv()).await.is_none(),
            "a call that nobody expected arrived"
        );
        fs::remove_file(self.path("runtime.sock")).unwrap();
    }

    /// The next of the test's calls to reach the runtime.
    pub(crate) async fn arrival(&mut self) -> Arrival {
        soon(self.runtime.as_mut().unwrap().1.recv()).await.unwrap()
    }

    /// Makes a call that succeeds with `reply`, and returns the request as the runtime got it.
    pub(crate) async fn relay(&mut self, path: &str, request: &[u8], reply: &[u8]) -> Vec<u8> {
        let mut result = Box::pin(outcome(self.caller().await.send(path, request).await));
        let mut arrival = tokio::select! {
            arrival = self.arrival() => arrival,
            early = &mut result => panic!("the call did not reach the runtime: {early:?}"),
        };
        assert_eq!(arrival.request.uri().path(), path);
        let received = arrival.message().await;
        arrival.succeed(reply);
        assert!(result.await.unwrap() == reply, "the reply was changed");
        received
    }

    /// Makes a call that the shim answers with an error of its own.
    pub(crate) async fn refusal(&self, path: &str, request: &[u8]) -> Status {
        let status = outcome(self.caller().await.send(path, request).await)
            .await
            .unwrap_err();
        assert!(status.message().starts_with("cri-shim: "), "{status}");
        status
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = self.shim.kill();
        let _ = self.shim.wait();
    }
}

fn write_config(dir: &Path, config: &str) {
    let paths = "listen = 'DIR/shim.sock'\nruntime_endpoint = 'unix://DIR/runtime.sock'\n\
                 state_dir = 'DIR/state'\nrun_dir = 'DIR/run'\n";
    let config = format!("{paths}{config}").replace("DIR", dir.to_str().unwrap());
    fs::write(dir.join("config.toml"), config).unwrap();
}

pub(crate) fn serve_command(dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cri-shim"));
    command
        .arg("serve")
        .env("CRI_SHIM_CONFIG", dir.join("config.toml"));
    command.stderr(
        fs::File::options()
            .create(true)
            .append(true)
            .open(dir.join("log"))
            .unwrap(),
    );
    command
}

async fn serve_connection(
    stream: UnixStream,
    script: SharedScript,
    to_test: mpsc::UnboundedSender<Arrival>,
) {
    let mut builder = h2::server::Builder::new();
    builder
        .initial_connection_window_size(LARGE)
        .max_pending_accept_reset_streams(usize::MAX);
    let Ok(mut connection) = builder.handshake(stream).await else {
        return;
    };
    while let Some(Ok((request, respond))) = connection.accept().await {
        let mut arrival = Arrival { request, respond };
        if arrival.request.headers().contains_key(MARK) {
            let _ = to_test.send(arrival);
            continue;
        }
        let method = arrival.request.uri().path().rsplit('/').next().unwrap();
        let is_watch = method == "ListAndWatch";
        let mut script = script.lock().unwrap();
        script.asked.push(method.into());
        let answer = script.answers.get(method).cloned();
        tokio::spawn(async move {
            let request = arrival.message().await;
            match answer.map_or(Some(Err(Status::unimplemented(""))), |answer| {
                answer(&request)
            }) {
                Some(Ok(message)) if is_watch => {
                    let mut reply = arrival.open_reply();
                    reply.send_data(framed(&message), false).unwrap();
                    let _ = poll_fn(|context| reply.poll_reset(context)).await;
                }
                Some(Ok(message)) => arrival.succeed(&message),
                Some(Err(status)) => arrival.fail(status),
                None => drop(poll_fn(|context| arrival.respond.poll_reset(context)).await),
            }
        });
    }
}
