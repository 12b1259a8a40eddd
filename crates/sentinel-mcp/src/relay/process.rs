//! The process of an MCP server. It runs under a subreaper, so that it ends even if the relay is killed.

use std::{
    ffi::OsString,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::io::{FdFlags, fcntl_setfd};
use sentinel_core::policy::mcp::McpServerId;
use sentinel_proxy::gate::stdio::StdioServerHost;
use sentinel_sandbox::process::build_subreaper_command;
use tokio::{
    net::unix::pipe,
    process::{Child, ChildStderr, ChildStdout},
};

use super::line_io::{BoundedLine, BoundedLineReader};

/// The time that a server has to exit after its standard input is closed.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(1);
const MAX_LOG_LINE_BYTES: usize = 4096;

/// How to start one MCP server.
pub struct ServerLaunchConfig {
    /// The server's name in prefixes and logs.
    pub id: McpServerId,
    /// The host to which payments to this server are attributed.
    pub host: StdioServerHost,
    /// The directory against which the guards resolve the server's relative paths.
    pub working_directory: PathBuf,
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The name and value of one variable to add to its environment.
    pub env_var: (&'static str, String),
    /// The time limit of the handshake and of each list.
    pub start_timeout: Duration,
    /// Whether the server is `sentinel mcp`. Its calls bypass the relay's guards, because it guards its own tools and
    /// some of them take a command only to check it.
    pub is_sentinel: bool,
}

pub(crate) struct McpServerProcess(Child);

impl McpServerProcess {
    /// Starts the server in `config`, and returns the process with its standard input and output.
    pub(crate) fn spawn(config: &ServerLaunchConfig) -> io::Result<(Self, pipe::Sender, ChildStdout)> {
        // The subreaper watches its own standard input to detect the relay's exit, so the server's input is passed as a
        // separate descriptor. Nothing else in this process spawns programs, so nothing else can inherit it.
        let (stdin_reader, stdin_writer) = io::pipe()?;
        fcntl_setfd(&stdin_reader, FdFlags::empty())?;
        let mut subreaper = build_subreaper_command(
            &Path::new("/dev/fd").join(stdin_reader.as_raw_fd().to_string()),
            config.argv.clone(),
        )?;
        subreaper.env(config.env_var.0, &config.env_var.1);
        let mut child = tokio::process::Command::from(subreaper).spawn()?;
        tokio::spawn(log_stderr(config.id.clone(), child.stderr.take().expect("stderr is piped")));
        let output = child.stdout.take().expect("stdout is piped");
        Ok((Self(child), pipe::Sender::from_owned_fd(OwnedFd::from(stdin_writer))?, output))
    }

    /// Waits for the grace period and then ends the server. Call it after closing the server's standard input. Returns
    /// the exit code if the server exited by itself.
    pub(crate) async fn shutdown(mut self) -> Option<i32> {
        let subreaper_stdin = self.0.stdin.take();
        let exit_status = tokio::time::timeout(SHUTDOWN_GRACE_PERIOD, self.0.wait()).await;
        drop(subreaper_stdin);
        let _ = self.0.wait().await;
        exit_status.ok()?.ok()?.code()
    }
}

async fn log_stderr(id: McpServerId, stderr: ChildStderr) {
    let mut lines = BoundedLineReader::new(stderr, MAX_LOG_LINE_BYTES);
    while let Some(BoundedLine::Complete(line) | BoundedLine::TooLong(line)) = lines.next_line().await {
        tracing::info!(
            event = "server_log",
            server = id.as_str(),
            "[{id}] {}",
            String::from_utf8_lossy(&line).trim_end()
        );
    }
}
