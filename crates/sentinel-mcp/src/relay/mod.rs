//! Relays messages between one MCP client and its servers. The `request` module lists the stages of a request.
//!
//! Everything runs on one thread, and a request that has nothing to wait for is forwarded during its first poll.
//! Messages therefore reach a server in the client's order, unless one waits for payment admission or for a list
//! refresh.

mod catalog;
mod error;
mod guard_check;
mod line_io;
mod merge;
mod payment_backend;
mod process;
mod request;
mod routing;
mod server;

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    io,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use sentinel_core::{
    policy::mcp::{McpPolicy, ToolNamingMode},
    refusal::PolicyDecision,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::{LocalSet, spawn_local},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    catalog::McpCatalog,
    line_io::{BoundedLine, BoundedLineReader, ClientLineSender, MAX_LINE_BYTES},
    request::RelayResponse,
    server::McpUpstreamServer,
};
pub use self::{payment_backend::PaymentBackend, process::ServerLaunchConfig};
use crate::{
    McpBackend,
    message::{INVALID_REQUEST, JsonRpcMessage, PARSE_ERROR},
};

/// The maximum number of unanswered client requests, and of messages in a batch.
const MAX_OPEN_REQUESTS: usize = 4_096;
/// The relay stops reading from the client while more lines than this await their responses.
const MAX_PENDING_LINES: usize = 4 * MAX_OPEN_REQUESTS;
const BACKPRESSURE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The inputs of [`run_relay`].
pub struct RelayConfig {
    /// The servers to start. There must be at least one.
    pub server_configs: Vec<ServerLaunchConfig>,
    /// The naming and timeout settings.
    pub settings: McpPolicy,
    /// The configuration file's action for unrecognized calls. The policy's action is read on each call, and the
    /// stricter of the two applies.
    pub min_default_action: PolicyDecision,
    /// The source of guard verdicts and of the policy.
    pub backend: Arc<dyn McpBackend>,
    /// Where payments are admitted and settled.
    pub payment_backend: PaymentBackend,
}

struct McpRelay {
    servers: Vec<Rc<McpUpstreamServer>>,
    /// The merged lists, or `None` for a single server whose names are not prefixed.
    catalog: Option<McpCatalog>,
    call_timeout: Duration,
    /// The configuration file's action for unrecognized calls, which the policy can only make stricter.
    min_default_action: PolicyDecision,
    backend: Arc<dyn McpBackend>,
    payment_backend: PaymentBackend,
    client: ClientLineSender,
    /// The cancellation token of each unanswered request, keyed by the JSON text of its ID.
    open_requests: RefCell<HashMap<String, CancellationToken>>,
    /// The tools that were listed to the client with an output schema.
    tools_with_output_schema: RefCell<HashSet<String>>,
    request_tasks: TaskTracker,
}

/// Starts the servers in `config` and relays between them and the client on `input` and `output`, until the client
/// disconnects or `shutdown` completes. Returns once every server has exited.
pub async fn run_relay(
    config: RelayConfig,
    input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Unpin,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()> {
    let RelayConfig { server_configs, settings, min_default_action, backend, payment_backend } = config;
    let started = server_configs.into_iter().map(McpUpstreamServer::start).collect::<io::Result<Vec<_>>>()?;
    let (servers, streams): (Vec<_>, Vec<_>) = started.into_iter().unzip();
    let (client, write_to_client) = ClientLineSender::new(output);
    let always_prefix = settings.tool_names == ToolNamingMode::Prefix;
    let relay = Rc::new(McpRelay {
        catalog: (servers.len() > 1 || always_prefix).then(|| McpCatalog::new(&servers, always_prefix)),
        servers,
        call_timeout: settings.call_timeout.duration(),
        min_default_action,
        backend,
        payment_backend,
        client,
        open_requests: RefCell::default(),
        tools_with_output_schema: RefCell::default(),
        request_tasks: TaskTracker::new(),
    });

    let serve = async {
        let spawn_supervisor =
            |(server_index, streams)| spawn_local(relay.clone().supervise_server(server_index, streams));
        let supervisors: Vec<_> = streams.into_iter().enumerate().map(spawn_supervisor).collect();
        let read_from_client = async {
            relay.read_client_lines(input).await;
            // A script may close its output right after writing and still expect the responses.
            relay.request_tasks.close();
            let _ = tokio::time::timeout(settings.start_timeout.duration(), relay.request_tasks.wait()).await;
        };
        tokio::select! { () = read_from_client => {}, () = write_to_client => {}, () = shutdown => {} }
        for cancellation in relay.open_requests.borrow().values() {
            cancellation.cancel();
        }
        for server in &relay.servers {
            server.shutdown();
        }
        for supervisor in supervisors {
            let _ = supervisor.await;
        }
    };
    LocalSet::new().run_until(serve).await;
    Ok(())
}

impl McpRelay {
    /// Forwards the messages of one server until it exits, and then tells the client which lists have changed.
    async fn supervise_server(self: Rc<Self>, server_index: usize, streams: server::McpServerStreams) {
        let forward_to_client = async |message| {
            self.client.send(self.rewrite_for_client(server_index, message).text).await;
        };
        self.servers[server_index].run_io_loop(streams, forward_to_client).await;
        for method in self.catalog.iter().flat_map(|catalog| catalog.get_list_changed_methods(server_index)) {
            self.client.send(JsonRpcMessage::notification(method, json!({})).text).await;
        }
    }

    async fn read_client_lines(self: &Rc<Self>, input: impl AsyncRead + Unpin) {
        let mut lines = BoundedLineReader::new(input, MAX_LINE_BYTES);
        while let Some(line) = lines.next_line().await {
            let text = match &line {
                BoundedLine::Complete(line) => str::from_utf8(line).map_err(|_| "The line is not UTF-8.".to_owned()),
                BoundedLine::TooLong(_) => Err(format!("The line is longer than {} MiB.", MAX_LINE_BYTES >> 20)),
            };
            match text.map(|text| text.trim_start_matches('\u{feff}')) {
                Ok(text) => self.dispatch_line(text),
                Err(cause) => {
                    self.client.send(JsonRpcMessage::error(&Value::Null, PARSE_ERROR, &cause, None).text).await;
                }
            }
            // Yield, so that this line's requests are forwarded before the next line is read.
            tokio::task::yield_now().await;
            // Apply backpressure to a client that does not read its responses.
            while self.request_tasks.len() > MAX_PENDING_LINES {
                tokio::time::sleep(BACKPRESSURE_POLL_INTERVAL).await;
            }
        }
    }

    /// Handles each message in `line` separately, and sends the responses of a batch together. Payments are settled
    /// only after the responses are written.
    fn dispatch_line(self: &Rc<Self>, line: &str) {
        let batch = JsonRpcMessage::split_batch(line).filter(|batch| (1..=MAX_OPEN_REQUESTS).contains(&batch.len()));
        let is_batch = batch.is_some();
        let spawn_handler = |text| {
            let message = JsonRpcMessage::parse(text).ok_or_else(|| build_invalid_message_error(text));
            spawn_local(self.clone().handle_message(message))
        };

        let handlers: Vec<_> = batch.unwrap_or(vec![line]).into_iter().map(spawn_handler).collect();
        let relay = self.clone();
        spawn_local(self.request_tasks.track_future(async move {
            let mut responses = Vec::new();
            let mut sent_payments = Vec::new();
            for handler in handlers {
                if let Ok(Some(RelayResponse { response, sent_payment })) = handler.await {
                    responses.push(response.text);
                    sent_payments.extend(sent_payment);
                }
            }
            let line = if is_batch { format!("[{}]", responses.join(",")) } else { responses.concat() };
            if !responses.is_empty() && relay.client.send(line).await {
                for sent_payment in sent_payments {
                    sent_payment.settle().await;
                }
            }
        }));
    }

    /// Returns the response to `message`, or `None` if it expects none or was cancelled. An `Err` holds the error
    /// response to text that could not be parsed.
    async fn handle_message(self: Rc<Self>, message: Result<JsonRpcMessage, JsonRpcMessage>) -> Option<RelayResponse> {
        let request = match message {
            Ok(request) if request.method.is_some() && !request.id.is_null() => request,
            Ok(message) => {
                self.forward_to_servers(message);
                return None;
            }
            Err(error) => return Some(error.into()),
        };

        let key = request.id.to_string();
        let cancellation = CancellationToken::new();
        if self.open_requests.borrow().contains_key(&key) || self.open_requests.borrow().len() >= MAX_OPEN_REQUESTS {
            let cause = format!("A request with this id is still open, or {MAX_OPEN_REQUESTS} others are.");
            return Some(JsonRpcMessage::error(&request.id, INVALID_REQUEST, &cause, None).into());
        }

        self.open_requests.borrow_mut().insert(key.clone(), cancellation.clone());
        let response = cancellation.run_until_cancelled(self.process_request(&request)).await;
        self.open_requests.borrow_mut().remove(&key);
        // `run_until_cancelled` prefers the response when it and the cancellation are ready in the same poll.
        if cancellation.is_cancelled() { None } else { response }
    }
}

fn build_invalid_message_error(text: &str) -> JsonRpcMessage {
    match serde_json::from_str::<Value>(text) {
        Ok(json) => {
            let id = Some(&json["id"]).filter(|id| id.is_string() || id.is_number()).unwrap_or(&Value::Null);
            JsonRpcMessage::error(id, INVALID_REQUEST, "That is not a JSON-RPC request, notification or reply.", None)
        }
        Err(error) => JsonRpcMessage::error(&Value::Null, PARSE_ERROR, &format!("That is not JSON: {error}."), None),
    }
}
