//! Fuzzes the stream readers: protocol detection, server-sent events and WebSocket frames. Results do not depend on
//! chunk boundaries, and frames are relayed unchanged.

#![no_main]

use std::{
    io,
    pin::pin,
    task::{Context, Poll, Waker},
};

use sentinel_core::{payment::responses::RpcResponseReader, stream::ChunkReader};
use sentinel_net::transport::{ReadAheadIo, protocol_detection::classify_prefix, websocket_frames::WebSocketFrame};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some(protocol) = classify_prefix(&data[..data.len() / 2]) {
        assert!(classify_prefix(data) == Some(protocol), "more input must not change the detected protocol");
    }

    assert_eq!(count_responses(data, 3), count_responses(data, usize::MAX));

    // A slice never blocks, so one poll completes the future.
    if let Poll::Ready(Ok(relayed)) = pin!(relay_frames(data)).poll(&mut Context::from_waker(Waker::noop())) {
        assert_eq!(relayed, data);
    }
});

/// Returns how many JSON-RPC responses are parsed from `body` when it arrives in chunks of `chunk_bytes`.
fn count_responses(body: &[u8], chunk_bytes: usize) -> usize {
    let mut reader = RpcResponseReader::default();
    for chunk in body.chunks(chunk_bytes) {
        reader.feed(chunk);
    }
    reader.take_responses().len()
}

/// Parses `data` as WebSocket frames, and returns the bytes that a relay would forward.
async fn relay_frames(data: &[u8]) -> io::Result<Vec<u8>> {
    let mut source = ReadAheadIo::new(data);
    let mut relayed = Vec::new();
    while let Some(mut frame) = WebSocketFrame::read_header(&mut source).await? {
        relayed.extend(&frame.header);
        while !frame.is_fully_read() {
            relayed.extend(frame.read_chunk(&mut source).await?.0);
        }
    }
    Ok(relayed)
}
