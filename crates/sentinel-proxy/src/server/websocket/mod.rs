//! Relays a WebSocket. Frames pass unchanged, and a client's message that contains a payment waits for the gate.

mod payments;

use std::{
    collections::VecDeque,
    io, mem,
    sync::{Arc, Mutex},
};

use http::{HeaderMap, Method, Uri};
use sentinel_core::{
    payment::{responses::RpcResponseReader, x402::refuse_unsupported},
    stream::ChunkReader,
};
use sentinel_ledger::RequestInfo;
use sentinel_net::transport::{
    AsyncIo, ReadAheadIo,
    spool::BodySpool,
    websocket_frames::{TextFrameEncoder, WebSocketFrame},
};
use sentinel_util::sync::lock;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use self::payments::{MessageVerdict, OutgoingMessage, PendingSocketRequest};
use super::{
    ProxyServer,
    body::{BodyInspector, BufferedBody},
    client_socket::ClientSocket,
    context::{OriginAccess, RequestContext},
};

/// The writer to the client, which both the server's messages and sentinel's refusals use.
type SharedWriter<W> = tokio::sync::Mutex<W>;

/// The state of one WebSocket after its handshake.
pub(super) struct WebSocketRelay {
    proxy: Arc<ProxyServer>,
    access: Arc<OriginAccess>,
    client_socket: ClientSocket,
    uri: Uri,
    /// The requests that await a response. The server's messages are parsed only while this queue is not empty.
    pending_requests: Mutex<VecDeque<PendingSocketRequest>>,
}

/// A client's message that may be JSON, and so is buffered to its end.
struct BufferedMessage {
    inspector: BodyInspector,
    /// The frames as they were received.
    frames: BodySpool,
    /// The unmasked content of those frames.
    payload: BodySpool,
}

impl WebSocketRelay {
    /// Creates the relay for the handshake request of `context`.
    pub(super) fn new(context: &RequestContext<'_>) -> Self {
        Self {
            proxy: context.session.proxy.clone(),
            access: context.access.clone(),
            client_socket: context.session.socket.clone(),
            uri: context.head.uri.clone(),
            pending_requests: Mutex::default(),
        }
    }

    /// Relays between `client` and `server`. A half-close is passed on in its own direction, and an error resets the
    /// client's connection.
    pub(super) async fn run(self: Box<Self>, client: impl AsyncIo, server: Box<dyn AsyncIo>) {
        let (client_reader, client_writer) = tokio::io::split(client);
        let (server_reader, server_writer) = tokio::io::split(server);
        let client_writer = SharedWriter::new(client_writer);
        let result = tokio::try_join!(
            self.relay_client_messages(ReadAheadIo::new(client_reader), server_writer, &client_writer),
            self.relay_server_messages(ReadAheadIo::new(server_reader), &client_writer),
        );
        if result.is_err() {
            self.client_socket.reset_on_close();
        }
    }

    /// Buffers each message for as long as it may be JSON, and streams any other.
    async fn relay_client_messages(
        &self,
        mut client_reader: ReadAheadIo<impl AsyncRead + Unpin>,
        mut server_writer: impl AsyncWrite + Unpin,
        client_writer: &SharedWriter<impl AsyncWrite + Unpin>,
    ) -> io::Result<()> {
        // This is `None` while the current message streams.
        let mut buffered_message = Some(self.create_message());
        while let Some(mut frame) = WebSocketFrame::read_header(&mut client_reader).await? {
            if frame.is_control() {
                copy_frame(frame, &mut client_reader, &mut server_writer).await?;
                continue;
            }
            let mut unsent_bytes = frame.header.clone();
            loop {
                let (raw_chunk, payload_chunk) = frame.read_chunk(&mut client_reader).await?;
                unsent_bytes.extend(raw_chunk);
                match &mut buffered_message {
                    Some(message) => {
                        message.inspector.feed(&payload_chunk);
                        message.frames.push(mem::take(&mut unsent_bytes).into());
                        message.payload.push(payload_chunk.into());
                        if !self.should_keep_buffering(message).await? {
                            write_spool(&mut server_writer, &message.frames).await?;
                            buffered_message = None;
                        }
                    }
                    None => write_and_flush(&mut server_writer, &mem::take(&mut unsent_bytes)).await?,
                }
                if frame.is_fully_read() {
                    break;
                }
            }
            if frame.is_final()
                && let Some(message) = buffered_message.replace(self.create_message())
            {
                Box::pin(self.forward_message(message, &mut server_writer, client_writer)).await?;
            }
        }
        server_writer.shutdown().await
    }

    fn create_message(&self) -> Box<BufferedMessage> {
        Box::new(BufferedMessage {
            inspector: BodyInspector::new(self.access.meters_rpc(), &HeaderMap::new()),
            frames: BodySpool::new(&self.proxy.spool_directory),
            payload: BodySpool::new(&self.proxy.spool_directory),
        })
    }

    /// Returns false once the rest of `message` may stream. JSON that is too long to buffer ends the connection, except
    /// in monitor mode.
    async fn should_keep_buffering(&self, message: &mut BufferedMessage) -> io::Result<bool> {
        let inspector = &message.inspector;
        let may_have_payment = inspector.has_view(|scanner| !scanner.is_done())
            || inspector.has_payment()
            || inspector.check_decoding().is_err();
        if may_have_payment && (message.frames.is_full() || message.payload.is_full()) {
            let refusal = refuse_unsupported("a JSON message that is too long to buffer");
            let result = self.proxy.admission.handle_unpriced_payment(&self.build_request_info(), refusal).await;
            result.map_err(io::Error::other)?;
            return Ok(false);
        }
        Ok(may_have_payment)
    }

    /// Sends a complete `message` to the server, or its refusal to the client.
    async fn forward_message(
        &self,
        message: Box<BufferedMessage>,
        server_writer: &mut (impl AsyncWrite + Unpin),
        client_writer: &SharedWriter<impl AsyncWrite + Unpin>,
    ) -> io::Result<()> {
        let BufferedMessage { mut inspector, frames, payload } = *message;
        inspector.finish();
        let payload = BufferedBody::new(Arc::new(payload), &inspector);
        match self.evaluate_message(inspector, frames, &payload).await {
            MessageVerdict::Send(OutgoingMessage::Original(frames)) => write_spool(server_writer, &frames).await,
            MessageVerdict::Send(OutgoingMessage::Rewritten(payload)) => {
                let mut encoder = TextFrameEncoder::new(payload.length(), true);
                for chunk in payload.to_chunks() {
                    write_and_flush(server_writer, &encoder.encode(&chunk?)).await?;
                }
                Ok(())
            }
            MessageVerdict::Refuse(frames) => write_and_flush(&mut *client_writer.lock().await, &frames).await,
        }
    }

    /// Streams the server's messages, and parses them while a request is pending.
    async fn relay_server_messages(
        &self,
        mut server_reader: ReadAheadIo<impl AsyncRead + Unpin>,
        client_writer: &SharedWriter<impl AsyncWrite + Unpin>,
    ) -> io::Result<()> {
        // The lock is held for a whole message, so that a refusal is never written inside one.
        let mut message_guard = None;
        let mut response_reader: Option<Box<RpcResponseReader>> = None;
        while let Some(mut frame) = WebSocketFrame::read_header(&mut server_reader).await? {
            let is_inside_message = message_guard.is_some();
            let mut writer = match message_guard.take() {
                Some(writer) => writer,
                None => client_writer.lock().await,
            };
            if frame.is_control() {
                copy_frame(frame, &mut server_reader, &mut *writer).await?;
                message_guard = is_inside_message.then_some(writer);
                continue;
            }
            if !is_inside_message {
                let has_pending_requests = !lock(&self.pending_requests).is_empty();
                response_reader = has_pending_requests.then(Box::default);
            }

            let mut unsent_bytes = frame.header.clone();
            loop {
                let (raw_chunk, payload_chunk) = frame.read_chunk(&mut server_reader).await?;
                if let Some(response_reader) = &mut response_reader {
                    let is_message_end = frame.is_fully_read() && frame.is_final();
                    self.observe_server_chunk(response_reader, &payload_chunk, is_message_end).await;
                }
                unsent_bytes.extend(raw_chunk);
                write_and_flush(&mut *writer, &mem::take(&mut unsent_bytes)).await?;
                if frame.is_fully_read() {
                    break;
                }
            }
            message_guard = (!frame.is_final()).then_some(writer);
        }
        drop(message_guard);
        client_writer.lock().await.shutdown().await
    }

    /// Feeds `chunk` to `reader`, and settles the requests that it answers before the client receives it.
    async fn observe_server_chunk(&self, reader: &mut RpcResponseReader, chunk: &[u8], is_message_end: bool) {
        reader.feed(chunk);
        for response in reader.take_responses() {
            if let Some(failure_record) = self.settle_response(response) {
                failure_record.await;
            }
        }
        if is_message_end {
            self.complete_untracked_payment();
        }
    }

    fn build_request_info(&self) -> Arc<RequestInfo> {
        self.access.build_request_info(&Method::GET, &self.uri)
    }
}

/// Streams `frame`, whose header has been read, from `reader` to `writer`.
async fn copy_frame(
    mut frame: WebSocketFrame,
    reader: &mut ReadAheadIo<impl AsyncRead + Unpin>,
    writer: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let mut unsent_bytes = frame.header.clone();
    loop {
        let (raw_chunk, _) = frame.read_chunk(reader).await?;
        unsent_bytes.extend(raw_chunk);
        write_and_flush(writer, &mem::take(&mut unsent_bytes)).await?;
        if frame.is_fully_read() {
            return Ok(());
        }
    }
}

async fn write_spool(writer: &mut (impl AsyncWrite + Unpin), spool: &BodySpool) -> io::Result<()> {
    for chunk in spool.read_chunks() {
        writer.write_all(&chunk?).await?;
    }
    writer.flush().await
}

async fn write_and_flush(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    writer.write_all(bytes).await?;
    writer.flush().await
}
