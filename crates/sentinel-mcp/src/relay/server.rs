//! The connection to one MCP server: its write queue and its pending requests. A failure here does not affect other
//! servers.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::{HashMap, HashSet},
    io,
    rc::Rc,
    time::Duration,
};

use sentinel_util::text::quote_untrusted;
use serde_json::{Value, json};
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    process::ChildStdout,
    sync::{Semaphore, mpsc, oneshot},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    error::RelayFailure,
    line_io::{BoundedLine, BoundedLineReader, MAX_LINE_BYTES},
    process::{McpServerProcess, ServerLaunchConfig},
};
use crate::message::JsonRpcMessage;

/// The amount of unread input above which a server is sent nothing further.
const MAX_QUEUED_BYTES: usize = 2 * MAX_LINE_BYTES;
/// A server is terminated after this many consecutive lines that are not MCP.
const MAX_INVALID_LINES: u32 = 1_000;
/// The maximum number of unanswered requests from one server to the client.
const MAX_SERVER_REQUESTS: usize = 1_024;
/// The maximum number of concurrent paid requests. Inside `sentinel run`, each holds a connection to its proxy.
const MAX_OPEN_PAYMENTS: usize = 64;
const COMMAND_NOT_FOUND_EXIT_CODE: i32 = 127;

/// A running MCP server.
pub(crate) struct McpUpstreamServer {
    pub(crate) config: ServerLaunchConfig,
    /// Limits the concurrent paid requests to this server.
    pub(crate) payment_semaphore: Semaphore,
    stdin_sender: mpsc::UnboundedSender<String>,
    queued_bytes: Cell<usize>,
    /// The unanswered requests to the server, keyed by the JSON text of their IDs.
    pending_requests: RefCell<HashMap<String, PendingRpcRequest>>,
    /// The server's unanswered requests to the client. While it may be waiting for a person, no timeout runs.
    server_request_ids: RefCell<HashSet<String>>,
    last_client_response_time: Cell<Instant>,
    shutdown_token: CancellationToken,
    /// The first reason why the server became unavailable.
    failure: OnceCell<RelayFailure>,
}

struct PendingRpcRequest {
    response_sender: oneshot::Sender<JsonRpcMessage>,
    progress_token: Value,
    last_activity_time: Instant,
}

/// The resources that [`McpUpstreamServer::run_io_loop`] consumes.
pub(crate) struct McpServerStreams {
    process: McpServerProcess,
    stdin: pipe::Sender,
    stdout: ChildStdout,
    queue: mpsc::UnboundedReceiver<String>,
}

impl McpUpstreamServer {
    pub(crate) fn start(config: ServerLaunchConfig) -> io::Result<(Rc<Self>, McpServerStreams)> {
        let (process, stdin, stdout) = McpServerProcess::spawn(&config)?;
        let (stdin_sender, queue) = mpsc::unbounded_channel();
        let server = Self {
            config,
            payment_semaphore: Semaphore::new(MAX_OPEN_PAYMENTS),
            stdin_sender,
            queued_bytes: Cell::new(0),
            pending_requests: RefCell::default(),
            server_request_ids: RefCell::default(),
            last_client_response_time: Cell::new(Instant::now()),
            shutdown_token: CancellationToken::new(),
            failure: OnceCell::new(),
        };
        Ok((Rc::new(server), McpServerStreams { process, stdin, stdout, queue }))
    }

    /// Exchanges messages with the process until it exits. Its requests and notifications go to `forward_to_client`.
    pub(crate) async fn run_io_loop(&self, streams: McpServerStreams, forward_to_client: impl AsyncFn(JsonRpcMessage)) {
        let McpServerStreams { process, mut stdin, stdout, mut queue } = streams;
        let write_queued_lines = async move {
            while let Some(line) = queue.recv().await {
                // Ignore a write error, because the server's last responses may still be unread.
                let _ = stdin.write_all(line.as_bytes()).await;
                self.queued_bytes.set(self.queued_bytes.get() - line.len());
            }
        };

        tokio::select! {
            biased;
            () = write_queued_lines => {}
            () = self.shutdown_token.cancelled() => {}
            () = self.read_messages(stdout, forward_to_client) => {}
        }

        self.shutdown_token.cancel();
        self.terminate(match process.shutdown().await {
            Some(COMMAND_NOT_FOUND_EXIT_CODE) => "could not start, since its command was not found".into(),
            Some(code) => format!("has exited with code {code}"),
            None => "has closed its output".into(),
        });
    }

    async fn read_messages(&self, stdout: ChildStdout, forward_to_client: impl AsyncFn(JsonRpcMessage)) {
        let mut lines = BoundedLineReader::new(stdout, MAX_LINE_BYTES);
        let mut invalid_line_count = 0;
        while let Some(line) = lines.next_line().await {
            let BoundedLine::Complete(line) = line else {
                return self.terminate(format!("was terminated for a line of over {} MiB", MAX_LINE_BYTES >> 20));
            };
            let line = String::from_utf8_lossy(&line);
            let line = line.trim_start_matches('\u{feff}');
            let texts = JsonRpcMessage::split_batch(line).unwrap_or_else(|| vec![line]);
            let messages: Vec<_> = texts.into_iter().filter_map(JsonRpcMessage::parse).collect();
            invalid_line_count = if messages.is_empty() { invalid_line_count + 1 } else { 0 };
            if invalid_line_count == 1 {
                tracing::warn!(
                    event = "server_junk",
                    "[{}] Dropped output that is not MCP: {}",
                    self.config.id,
                    quote_untrusted(line.trim())
                );
            } else if invalid_line_count == MAX_INVALID_LINES {
                return self.terminate(format!("was terminated after {MAX_INVALID_LINES} lines that are not MCP"));
            }
            for message in messages {
                if let Some(message) = self.handle_message(message) {
                    forward_to_client(message).await;
                }
            }
        }
    }

    /// Updates the request tables for `message`, and returns it if it should be forwarded to the client. A response is
    /// delivered only to a request that was sent to this server.
    fn handle_message(&self, message: JsonRpcMessage) -> Option<JsonRpcMessage> {
        match message.method.as_deref() {
            None => {
                let request = self.pending_requests.borrow_mut().remove(&message.id.to_string())?;
                let _ = request.response_sender.send(message);
                return None;
            }
            Some("notifications/progress") => {
                let token = message.get_value(&["params", "progressToken"]);
                let mut pending = self.pending_requests.borrow_mut();
                let matching_requests =
                    pending.values_mut().filter(|pending| !token.is_null() && pending.progress_token == token);
                for pending in matching_requests {
                    pending.last_activity_time = Instant::now();
                }
            }
            Some("notifications/cancelled") => {
                self.complete_server_request(&message.get_value(&["params", "requestId"]));
            }
            Some(_) if message.id.is_null() => {}
            Some(_) if self.server_request_ids.borrow().len() >= MAX_SERVER_REQUESTS => {
                self.terminate(format!("was terminated for making over {MAX_SERVER_REQUESTS} requests at once"));
                return None;
            }
            Some(_) => {
                self.server_request_ids.borrow_mut().insert(message.id.to_string());
            }
        }
        Some(message)
    }

    /// Marks the server's request `id` as answered, and returns whether it was open.
    pub(crate) fn complete_server_request(&self, id: &Value) -> bool {
        let was_open = self.server_request_ids.borrow_mut().remove(&id.to_string());
        if was_open {
            self.last_client_response_time.set(Instant::now());
        }
        was_open
    }

    /// Fails if the server has exited or is not reading its input.
    pub(crate) fn ensure_available(&self) -> Result<(), RelayFailure> {
        match self.failure.get() {
            Some(failure) => Err(failure.clone()),
            None if self.shutdown_token.is_cancelled() => {
                Err(RelayFailure::server_ended(&self.config.id, "has exited"))
            }
            None if self.queued_bytes.get() > MAX_QUEUED_BYTES => {
                Err(RelayFailure::server_timeout(&self.config.id, "is not reading"))
            }
            None => Ok(()),
        }
    }

    /// Queues `message`. Messages reach the server in the order of these calls.
    pub(crate) fn send_message(&self, message: &JsonRpcMessage) -> Result<(), RelayFailure> {
        self.ensure_available()?;
        self.queued_bytes.set(self.queued_bytes.get() + message.text.len() + 1);
        let _ = self.stdin_sender.send(format!("{}\n", message.text));
        Ok(())
    }

    pub(crate) fn send_request(self: &Rc<Self>, request: &JsonRpcMessage) -> Result<RpcResponseHandle, RelayFailure> {
        self.send_message(request)?;
        let (response_sender, response_receiver) = oneshot::channel();
        let progress_token = request.get_value(&["params", "_meta", "progressToken"]);
        self.pending_requests.borrow_mut().insert(
            request.id.to_string(),
            PendingRpcRequest { response_sender, progress_token, last_activity_time: Instant::now() },
        );
        Ok(RpcResponseHandle { server: self.clone(), id: request.id.clone(), response_receiver })
    }

    pub(crate) fn has_pending_request(&self, id: &Value) -> bool {
        self.pending_requests.borrow().contains_key(&id.to_string())
    }

    /// Fails the pending requests and ends the process. Only the first `reason` is kept.
    pub(crate) fn terminate(&self, reason: String) {
        let failure = RelayFailure::server_ended(&self.config.id, &reason);
        if self.failure.set(failure.clone()).is_ok() {
            tracing::warn!(event = "server_ended", server = self.config.id.as_str(), "{}", failure.message);
        }
        self.pending_requests.borrow_mut().clear();
        self.shutdown_token.cancel();
    }

    /// Ends the process without logging a failure.
    pub(crate) fn shutdown(&self) {
        let _ = self.failure.set(RelayFailure::server_ended(&self.config.id, "has been closed"));
        self.shutdown_token.cancel();
    }
}

/// A request in flight. After the handle is dropped, a late response is discarded.
pub(crate) struct RpcResponseHandle {
    server: Rc<McpUpstreamServer>,
    id: Value,
    response_receiver: oneshot::Receiver<JsonRpcMessage>,
}

impl RpcResponseHandle {
    /// Waits for the response, and cancels the request on timeout. `timeout` restarts on each progress notification,
    /// and is suspended while the server waits for the client.
    pub(crate) async fn wait_for_response(mut self, timeout: Duration) -> Result<JsonRpcMessage, RelayFailure> {
        let server = self.server.clone();
        loop {
            let last_activity_time =
                server.pending_requests.borrow().get(&self.id.to_string()).map(|pending| pending.last_activity_time);
            let is_waiting_for_client = !server.server_request_ids.borrow().is_empty();
            let idle_since = match last_activity_time {
                Some(time) if !is_waiting_for_client => Some(time.max(server.last_client_response_time.get())),
                _ => None,
            };
            let remaining =
                timeout.saturating_sub(idle_since.map_or(Duration::ZERO, |idle_since| idle_since.elapsed()));
            match tokio::time::timeout(remaining, &mut self.response_receiver).await {
                Ok(Ok(response)) => return Ok(response),
                Ok(Err(_)) => {
                    return Err(server
                        .ensure_available()
                        .err()
                        .unwrap_or_else(|| RelayFailure::server_ended(&server.config.id, "has ended")));
                }
                Err(_) if remaining.is_zero() => break,
                Err(_) => {}
            }
        }

        let params = json!({ "requestId": self.id, "reason": "It timed out." });
        let _ = server.send_message(&JsonRpcMessage::notification("notifications/cancelled", params));
        Err(RelayFailure::server_timeout(&server.config.id, &format!("sent no response within {timeout:?}")))
    }
}

impl Drop for RpcResponseHandle {
    fn drop(&mut self) {
        // The client may have reused the ID since this request was cancelled, so remove only a closed entry.
        self.response_receiver.close();
        let mut pending = self.server.pending_requests.borrow_mut();
        let key = self.id.to_string();
        if pending.get(&key).is_some_and(|pending| pending.response_sender.is_closed()) {
            pending.remove(&key);
        }
    }
}
