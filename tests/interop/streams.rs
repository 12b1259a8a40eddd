//! Real WebSocket and gRPC clients exchange messages through sentinel.

use crate::{
    harness::{
        agent::{HOSTS, InteropAgent},
        environment::SOURCE_DIRECTORY,
        server::ExternalServer,
    },
    support::origin::OriginProtocol,
};

/// Runs `script` as a server (no argument) and then as a client of each host, and asserts that it prints `expected`.
async fn assert_client_output(script: &str, expected: &str) {
    let script = format!("{SOURCE_DIRECTORY}/tools/{script}");
    let server = ExternalServer::start(OriginProtocol::Http2, &["python", &script]).await;
    let agent = InteropAgent::new(&server.origin);
    for host in HOSTS {
        assert_eq!(agent.run(&["python", &script, host]).stdout, expected, "{host}");
    }
}

/// The origin also offers HTTP/2, which does not support `Upgrade`.
#[tokio::test(flavor = "multi_thread")]
async fn websocket_echoes_and_closes_cleanly() {
    assert_client_output("websocket_echo.py", "text True\nmegabyte True\nping True\nclosed 1000\n").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn bidirectional_grpc_stream_preserves_status_and_trailers() {
    assert_client_output("grpc_echo.py", "ONE\nTWO\nTHREE\nstatus 5, no more, heard 3\n").await;
}
