//! git clones from and pushes to `git http-backend` through sentinel.

use std::io::{Seek, Write};

use bytes::Bytes;
use http::{Request, Response};
use sentinel_net::transport::BoxBody;

use crate::{
    harness::{
        agent::{INTERCEPTED_HOST, InteropAgent, TUNNELLED_HOST},
        environment::InteropEnvironment,
    },
    support::{
        SeededRng,
        origin::{MockOrigin, OriginProtocol, build_full_body},
    },
};

/// git streams a pack without a `Content-Length` when it exceeds `http.postBuffer`, which defaults to 1 MiB.
#[tokio::test(flavor = "multi_thread")]
async fn pushes_streamed_pack_over_http1() {
    push_and_clone(&[]).await;
}

/// The pack is sent with its length. When streaming over HTTP/2, git and libcurl 7.88 sometimes deadlock with any
/// server, intercepted or not (<https://github.com/git/git/pull/1608>).
#[tokio::test(flavor = "multi_thread")]
async fn pushes_buffered_pack_over_http2() {
    push_and_clone(&["-c", "http.version=HTTP/2", "-c", "http.postBuffer=8m"]).await;
}

/// Asserts that content pushed through an intercepted host is cloned through a tunnelled one, and the reverse.
async fn push_and_clone(git_options: &[&str]) {
    for protocol in [OriginProtocol::Http1, OriginProtocol::Http2] {
        let server = InteropEnvironment::new();
        server.run(&["git", "init", "--bare", "--initial-branch=main", "repo"]);
        let origin = MockOrigin::start_with_handler(protocol, move |request| run_http_backend(&server, request)).await;
        let agent = InteropAgent::new(&origin);
        let mut rng = SeededRng(1);
        agent.environment.write_file(".gitconfig", "[user]\nname = Test\nemail = a@b.test\n");
        let run_git = |argv: &[&str]| agent.run(&[&["git"], git_options, argv].concat());

        let mut pushed_content = None;
        for (directory, host) in [("a", INTERCEPTED_HOST), ("b", TUNNELLED_HOST), ("c", INTERCEPTED_HOST)] {
            let file_path = format!("{directory}/noise");
            run_git(&["clone", &format!("https://{host}/repo"), directory]);
            assert!(
                std::fs::read(agent.environment.path().join(&file_path)).ok() == pushed_content,
                "{protocol:?}, {host}"
            );

            let random_content: Vec<_> = (0..2 << 20).map(|_| rng.next_below(256) as u8).collect();
            agent.environment.write_file(&file_path, &random_content);
            agent.environment.run(&["git", "-C", directory, "add", "noise"]);
            agent.environment.run(&["git", "-C", directory, "commit", "--message", "Make noise"]);
            run_git(&["-C", directory, "push", "origin", "HEAD:main"]);
            pushed_content = Some(random_content);
        }
    }
}

/// Serves `request` by running `git http-backend` as a CGI program (RFC 3875).
fn run_http_backend(server: &InteropEnvironment, request: &Request<Bytes>) -> Response<BoxBody> {
    let mut body = tempfile::tempfile().unwrap();
    body.write_all(request.body()).unwrap();
    body.rewind().unwrap();

    let get_header = |name| request.headers().get(name).map_or("", |value| value.to_str().unwrap());
    let mut command = server.build_command(&["git", "http-backend"]);
    command.stdin(body).env("GIT_PROJECT_ROOT", server.path()).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "test"),
        ("REQUEST_METHOD", request.method().as_str()),
        ("PATH_INFO", request.uri().path()),
        ("QUERY_STRING", request.uri().query().unwrap_or_default()),
        ("CONTENT_TYPE", get_header("content-type")),
        ("HTTP_CONTENT_ENCODING", get_header("content-encoding")),
        ("HTTP_GIT_PROTOCOL", get_header("git-protocol")),
    ]);
    let output = Bytes::from(command.output().unwrap().stdout);

    let mut headers = [httparse::EMPTY_HEADER; 16];
    let (header_length, headers) = httparse::parse_headers(&output, &mut headers).unwrap().unwrap();
    let response = headers.iter().fold(Response::builder(), |response, header| match header.name {
        "Status" => response.status(&header.value[..3]),
        name => response.header(name, header.value),
    });
    response.body(build_full_body(output.slice(header_length..))).unwrap()
}
