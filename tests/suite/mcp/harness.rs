//! The client and server ends of an MCP relay. Each server is a shell that connects its standard streams to two FIFOs,
//! which the test reads and writes.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
};

use serde_json::{Value, json};

use crate::support::{TEST_TIMEOUT, project::TestProject};

/// The arguments that run a sentinel command inside `sentinel run`, without a sandbox.
pub(crate) const RUN_PREFIX: [&str; 4] = ["run", "--no-isolate", "--", env!("CARGO_BIN_EXE_sentinel")];

/// One end of a bidirectional, line-delimited stream.
pub(crate) struct LineChannel {
    writer: Option<Box<dyn Write>>,
    lines: Receiver<String>,
}

impl LineChannel {
    fn new(writer: impl Write + 'static, reader: impl Read + Send + 'static) -> Self {
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { writer: Some(Box::new(writer)), lines }
    }

    pub(crate) fn send(&mut self, line: impl std::fmt::Display) {
        self.writer.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub(crate) fn close(&mut self) {
        self.writer = None;
    }

    #[track_caller]
    pub(crate) fn receive_line(&self) -> String {
        self.lines.recv_timeout(TEST_TIMEOUT).expect("a line before the timeout")
    }

    #[track_caller]
    pub(crate) fn receive(&self) -> Value {
        serde_json::from_str(&self.receive_line()).unwrap()
    }

    /// Returns the next response, skipping notifications and requests.
    #[track_caller]
    pub(crate) fn receive_response(&self) -> Value {
        std::iter::repeat_with(|| self.receive()).find(|message| message.get("method").is_none()).unwrap()
    }

    /// Sends `request` and returns the next response.
    #[track_caller]
    pub(crate) fn send_request(&mut self, request: Value) -> Value {
        self.send(request);
        self.receive_response()
    }

    /// Responds to the next request with `result`, and returns that request.
    #[track_caller]
    pub(crate) fn respond(&mut self, result: Value) -> Value {
        let request = self.receive();
        self.send(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result }));
        request
    }
}

/// A sentinel process that is killed on drop.
pub(crate) struct ChildGuard(pub Child);

impl ChildGuard {
    pub(crate) fn start(mut command: Command) -> (Self, LineChannel) {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let client = LineChannel::new(child.stdin.take().unwrap(), child.stdout.take().unwrap());
        (Self(child), client)
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The last line of every test policy, because an empty policy file is an error.
pub(crate) const POLICY_FOOTER: &str = "# The rest are defaults.";

pub(crate) fn create_project(policy: &str) -> TestProject {
    let project = TestProject::with_files(&[]);
    std::fs::write(project.home.file_path("sentinel.toml"), format!("{policy}\n{POLICY_FOOTER}")).unwrap();
    project
}

/// Builds the configuration of a server that copies its input to the FIFO `<id>.in` and its output from `<id>.out`.
pub(crate) fn build_fifo_server_config(id: &str) -> Value {
    json!({ "command": "bash", "args": ["-c", format!("exec 3<&0 4<{id}.out; cat <&3 >{id}.in & exec cat <&4")] })
}

/// Starts `mcp proxy` after `command_prefix`. Returns the process, the client's end and one server end per ID.
pub(crate) fn start_relay<const N: usize>(
    project: &TestProject,
    command_prefix: &[&str],
    ids: [&str; N],
) -> (ChildGuard, LineChannel, [LineChannel; N]) {
    let servers: Value = ids.iter().map(|id| (*id, build_fifo_server_config(id))).collect();
    project.write_file("servers.json", json!({ "mcpServers": servers }).to_string());
    for id in ids {
        project.run_shell(&format!("rm -f {id}.in {id}.out; mkfifo {id}.in {id}.out"));
    }

    let (process, client) = ChildGuard::start(
        project.build_command(&[command_prefix, &["mcp", "proxy", "--config", "servers.json"]].concat()),
    );
    // Opening a FIFO for both reading and writing does not block, even if the server never starts.
    let open_fifo = |name: String| File::options().read(true).write(true).open(project.file_path(&name)).unwrap();
    (process, client, ids.map(|id| LineChannel::new(open_fifo(format!("{id}.out")), open_fifo(format!("{id}.in")))))
}

pub(crate) fn build_request(id: impl Into<Value>, method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id.into(), "method": method, "params": params })
}

pub(crate) fn build_tool_call(id: u64, tool: &str, arguments: Value) -> Value {
    build_request(id, "tools/call", json!({ "name": tool, "arguments": arguments }))
}

pub(crate) fn build_initialize_request() -> Value {
    let client = json!({ "name": "test", "version": "1" });
    build_request(0, "initialize", json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client }))
}

pub(crate) fn build_tool_list(names: &[&str]) -> Value {
    json!({ "tools": names.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>() })
}

/// Returns the string at `key` in each object of the JSON array `list`.
pub(crate) fn collect_strings<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[key].as_str().unwrap()).collect()
}

/// Asserts that `reply` is a tool error, and returns the sentinel error code in its text content.
#[track_caller]
pub(crate) fn get_error_code(reply: &Value) -> String {
    assert_eq!(reply["result"]["isError"], true, "{reply}");
    let body: Value = serde_json::from_str(reply["result"]["content"][0]["text"].as_str().unwrap()).unwrap();
    body["code"].as_str().unwrap().into()
}

/// Asserts that the relay forwarded no earlier message, by sending a ping that must be the next message that `server`
/// receives. `server` must be the relay's only server.
#[track_caller]
pub(crate) fn assert_nothing_forwarded(client: &mut LineChannel, server: &mut LineChannel) {
    client.send(build_request("quiet", "ping", json!({})));
    assert_eq!(server.respond(json!({}))["id"], "quiet");
    assert_eq!(client.receive_response()["id"], "quiet");
}
