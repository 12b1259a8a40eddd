//! Third-party programs that run in the background during a test.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
};

use tokio::{io::copy_bidirectional, net::TcpStream};

use super::environment::InteropEnvironment;
use crate::support::{
    TEST_TIMEOUT,
    origin::{MockOrigin, OriginProtocol},
};

/// A child process with line-based input and output, which is killed when this is dropped.
pub(crate) struct BackgroundProcess {
    child: Child,
    stdout_lines: Receiver<String>,
}

impl BackgroundProcess {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, stdout_lines) = channel();
        std::thread::spawn(move || stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, stdout_lines }
    }

    pub(crate) fn write_line(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Kills the process, and returns its unread output lines.
    pub(crate) fn kill(&mut self) -> Vec<String> {
        self.child.kill().unwrap();
        self.stdout_lines.iter().collect()
    }

    #[track_caller]
    pub(crate) fn read_line(&self) -> String {
        self.stdout_lines.recv_timeout(TEST_TIMEOUT).expect("a line from the process")
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A third-party server, behind a mock origin that terminates TLS for any host name.
pub(crate) struct ExternalServer {
    pub origin: MockOrigin,
    /// The server's own plaintext port.
    pub port: u16,
    pub process: BackgroundProcess,
    _environment: InteropEnvironment,
}

impl ExternalServer {
    /// Starts `argv`, whose first line of output must be the loopback port that it listens on.
    pub(crate) async fn start(protocol: OriginProtocol, argv: &[&str]) -> Self {
        let environment = InteropEnvironment::new();
        let process = BackgroundProcess::start(&mut environment.build_command(argv));
        let port = process.read_line().parse().unwrap();
        let origin = MockOrigin::start_raw(protocol, move |mut client_stream| async move {
            let Ok(mut server_stream) = TcpStream::connect(("127.0.0.1", port)).await else { return };
            server_stream.set_nodelay(true).unwrap();
            let _ = copy_bidirectional(&mut client_stream, &mut server_stream).await;
        });
        Self { origin: origin.await, port, process, _environment: environment }
    }
}
