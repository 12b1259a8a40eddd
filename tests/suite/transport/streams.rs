//! Streams are forwarded without buffering, and without a limit on their duration.

use std::time::Duration;

use http::HeaderMap;

use super::*;
use crate::support::raw::*;

#[tokio::test(flavor = "multi_thread")]
async fn forwards_each_event_before_next_is_sent() {
    let (_home, proxy) = start_proxy("");
    for protocol in HTTP1_PROTOCOLS {
        let (mut client, mut server) =
            start_exchange(&proxy, protocol, "POST /", "Transfer-Encoding: chunked\r\n").await;
        server.send(CHUNKED_RESPONSE_HEAD).await;
        assert_eq!(client.read_head().await.status(), 200);
        for event in ["data: 1\n\n", "data: 2\n\n"] {
            server.send_chunk(event).await;
            assert_eq!(client.read_chunk().await, event.as_bytes());
            client.send_chunk("seen").await;
            assert_eq!(server.read_chunk().await, b"seen");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_stream_open_while_gaps_stay_below_idle_timeout() {
    let (_home, proxy) = start_proxy("network.idle_timeout = '2s'");
    let (mut client, mut server) = start_exchange(&proxy, OriginProtocol::Http1, "GET /", "").await;
    server.send(CHUNKED_RESPONSE_HEAD).await;
    client.read_head().await;
    // The gaps add up to more than the idle timeout and its grace period.
    for _ in 0..3 {
        tokio::time::sleep(Duration::from_millis(1400)).await;
        server.send_chunk("data: 1\n\n").await;
        assert_eq!(client.read_chunk().await, b"data: 1\n\n");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn closes_idle_stream_on_both_sides() {
    let (_home, proxy) = start_proxy("network.idle_timeout = '1s'");
    let (mut client, mut server) = start_exchange(&proxy, OriginProtocol::Plaintext, "GET /", "").await;
    server.send(CHUNKED_RESPONSE_HEAD).await;
    assert_eq!(client.read_head().await.status(), 200);
    assert!(client.is_at_eof().await);
    assert!(server.is_at_eof().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_grpc_in_both_directions_and_forwards_status() {
    let (_home, proxy) = start_proxy("");
    let not_found = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 5.into())]);
    for protocol in [OriginProtocol::Http2, OriginProtocol::Plaintext] {
        let origin = ManualOrigin::start(protocol).await;
        let mut client = connect_http2(&proxy, &origin).await;
        let mut call = build_http2_request("POST", &origin, "/a.B/Chat");
        call.headers_mut().insert("te", "trailers".parse().unwrap());
        call.headers_mut().insert("content-type", "application/grpc".parse().unwrap());
        let (response, mut upload) = client.send_request(call.clone(), false).unwrap();
        let mut streams = origin.accept_http2().await;
        let (mut request, mut responder) = streams.accept_stream().await;
        assert_eq!(request.headers(), call.headers());

        let mut reply = responder.send_response(build_status_response(200), false).unwrap();
        let mut response = await_with_timeout(response).await.unwrap().into_body();
        for message in ["\0\0\0\0\x01a", "\0\0\0\0\x01b"] {
            upload.send_data(message.into(), false).unwrap();
            reply.send_data(read_http2_data(request.body_mut()).await.unwrap().unwrap(), false).unwrap();
            assert_eq!(read_http2_data(&mut response).await.unwrap().unwrap(), message);
        }

        // When the server ends a call before the client does, it resets the still-open request stream.
        reply.send_trailers(not_found.clone()).unwrap();
        drop((request, responder, reply));
        assert_eq!(read_http2_body(response).await.unwrap(), (Vec::new(), not_found.clone()));

        // A trailers-only response is a single HEADERS frame that also ends the stream.
        let (response, _upload) = client.send_request(call, false).unwrap();
        let mut trailers_only = build_status_response(200);
        *trailers_only.headers_mut() = not_found.clone();
        streams.accept_stream().await.1.send_response(trailers_only, true).unwrap();
        let response = await_with_timeout(response).await.unwrap();
        assert_eq!(response.headers(), &not_found);
        assert!(response.body().is_end_stream());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn propagates_cancellation_upstream_while_upload_is_blocked() {
    let (_home, proxy) = start_proxy("");
    let origin = ManualOrigin::start(OriginProtocol::Http2).await;

    let mut client = connect_http2(&proxy, &origin).await;
    let mut streams = None;
    for (length, has_response) in [(0, false), (0, true), (500_000, false), (500_000, true)] {
        let (response, mut upload) = client.send_request(build_http2_request("POST", &origin, "/"), false).unwrap();
        upload.send_data(generate_test_bytes(length), false).unwrap();
        if streams.is_none() {
            streams = Some(origin.accept_http2().await);
        }
        let (mut request, mut responder) = streams.as_mut().unwrap().accept_stream().await;
        // Exhaust the flow-control window without releasing it.
        let mut window = length.min(65_535);
        while window > 0 {
            window -= await_with_timeout(request.body_mut().data()).await.unwrap().unwrap().len();
        }

        let reason = if has_response {
            let mut reply = responder.send_response(build_status_response(200), false).unwrap();
            let _response = await_with_timeout(response).await.unwrap();
            upload.send_reset(h2::Reason::CANCEL);
            await_with_timeout(std::future::poll_fn(|cx| reply.poll_reset(cx))).await
        } else {
            upload.send_reset(h2::Reason::CANCEL);
            await_with_timeout(std::future::poll_fn(|cx| responder.poll_reset(cx))).await
        };
        assert_eq!(reason.unwrap(), h2::Reason::CANCEL);
    }
}
