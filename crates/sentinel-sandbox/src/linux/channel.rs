//! Sends messages, each with at most one file descriptor, between two processes of this binary.

use std::{
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use rustix::{
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recvmsg, sendmsg,
    },
};
use serde::{Serialize, de::DeserializeOwned};

const CONTROL_MESSAGE_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// One end of a Unix socket pair. Each message is a length followed by JSON.
///
/// The length is not validated, because the sandboxed command never holds an end.
pub(super) struct IpcChannel(UnixStream);

impl IpcChannel {
    pub(super) fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(first, second)| (Self(first), Self(second)))
    }

    pub(super) fn set_send_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_write_timeout(Some(timeout))
    }

    pub(super) fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with_descriptor(message, None)
    }

    pub(super) fn send_with_descriptor(
        &self,
        message: &impl Serialize,
        descriptor: Option<BorrowedFd>,
    ) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let frame = [&body.len().to_ne_bytes()[..], &body].concat();
        let mut control_buffer = [MaybeUninit::uninit(); CONTROL_MESSAGE_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut control_buffer);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let sent_bytes =
            retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(&frame)], &mut control, SendFlags::NOSIGNAL))?;
        (&self.0).write_all(&frame[sent_bytes..])
    }

    pub(super) fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(self.receive_with_descriptor()?.0)
    }

    pub(super) fn receive_with_descriptor<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let mut length = [0; size_of::<usize>()];
        let mut control_buffer = [MaybeUninit::uninit(); CONTROL_MESSAGE_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
        let flags = RecvFlags::CMSG_CLOEXEC;
        let read_bytes =
            retry_on_intr(|| recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, flags))?.bytes;
        if read_bytes == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer process exited without a response"));
        }

        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });

        (&self.0).read_exact(&mut length[read_bytes..])?;
        let mut body = vec![0; usize::from_ne_bytes(length)];
        (&self.0).read_exact(&mut body)?;
        Ok((serde_json::from_slice(&body)?, descriptor))
    }
}

impl From<OwnedFd> for IpcChannel {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor.into())
    }
}

impl AsFd for IpcChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
