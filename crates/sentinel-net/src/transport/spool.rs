//! A buffered body: in memory while the [buffer limit](super::buffer_limit) allows, and otherwise in a file.
//!
//! The file has no name, and is encrypted with a key that exists only in memory, so no body can be recovered from the
//! disk. It is accessed synchronously, one block at a time, which normally touches only the page cache.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use bytes::Bytes;
use hyper::body::{Body, Frame};
use sentinel_util::random;

use super::{
    BoxError, MAX_WRITE_BYTES,
    buffer_limit::{BufferKind, BufferReservation},
};

/// The largest body that is buffered.
pub(crate) const MAX_SPOOL_BYTES: usize = 256 << 20;
/// The limit on the files of all spools together.
const MAX_DISK_BYTES: u64 = 4 << 30;
/// Spools leave this much of the file system free, because the ledger is on it too.
const MIN_FREE_DISK_BYTES: u64 = 256 << 20;
const BLOCK_BYTES: usize = MAX_WRITE_BYTES;

static DISK_BYTES: AtomicU64 = AtomicU64::new(0);

/// An append-only sequence of bytes that can be read any number of times.
pub struct BodySpool {
    directory: Arc<Path>,
    blocks: Vec<SpoolBlock>,
    /// The bytes after the last block.
    tail: Vec<u8>,
    length: usize,
    /// Covers the first chunk, the tail, and the blocks for which the file had no capacity.
    required_reservation: BufferReservation,
    /// Covers the other blocks in memory.
    optional_reservation: BufferReservation,
    file: Option<Box<SpoolFile>>,
    is_full: bool,
}

enum SpoolBlock {
    Memory(Bytes),
    File { offset: u64, length: usize },
}

impl BodySpool {
    /// Creates an empty spool that overflows to a file in `directory`.
    pub fn new(directory: &Arc<Path>) -> Self {
        Self {
            directory: directory.clone(),
            blocks: Vec::new(),
            tail: Vec::new(),
            length: 0,
            required_reservation: BufferReservation::default(),
            optional_reservation: BufferReservation::default(),
            file: None,
            is_full: false,
        }
    }

    /// Returns whether a limit has been reached. No byte is lost, but the caller must stop appending.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Returns the number of bytes that were appended.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Appends `chunk`. The first chunk is not copied, since most bodies have no other.
    pub fn push(&mut self, chunk: Bytes) {
        if self.length > 0 || chunk.is_empty() {
            return self.extend(&chunk);
        }
        self.length = chunk.len();
        self.reserve_required(chunk.len());
        self.blocks.push(SpoolBlock::Memory(chunk));
    }

    /// Appends a copy of `bytes`.
    pub fn extend(&mut self, mut bytes: &[u8]) {
        self.length += bytes.len();
        self.is_full |= self.length > MAX_SPOOL_BYTES;
        while !bytes.is_empty() {
            if self.tail.capacity() == 0 {
                self.reserve_required(BLOCK_BYTES);
                self.tail.reserve_exact(BLOCK_BYTES);
            }
            let (head, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.tail.len()));
            self.tail.extend_from_slice(head);
            bytes = rest;
            if self.tail.len() == BLOCK_BYTES {
                self.store_tail();
            }
        }
    }

    /// Returns the chunks in order.
    pub fn read_chunks(&self) -> impl Iterator<Item = io::Result<Bytes>> {
        (0..self.count_chunks()).map(|index| self.read_chunk(index))
    }

    /// Returns a body that yields the content.
    pub fn to_body(self: &Arc<Self>) -> SpoolBody {
        SpoolBody { spool: (self.length > 0).then(|| self.clone()), next_index: 0 }
    }

    fn count_chunks(&self) -> usize {
        self.blocks.len() + usize::from(!self.tail.is_empty())
    }

    fn read_chunk(&self, index: usize) -> io::Result<Bytes> {
        match (self.blocks.get(index), &self.file) {
            (Some(SpoolBlock::Memory(bytes)), _) => Ok(bytes.clone()),
            (Some(&SpoolBlock::File { offset, length }), Some(file)) => file.read(offset, length),
            _ => Ok(Bytes::copy_from_slice(&self.tail)),
        }
    }

    fn reserve_required(&mut self, added_bytes: usize) {
        self.is_full |= self
            .required_reservation
            .try_grow_to(self.required_reservation.bytes() + added_bytes, BufferKind::Required)
            .is_err();
    }

    /// Moves the full tail into a block: in optional memory, otherwise in the file, otherwise in required memory.
    fn store_tail(&mut self) {
        let has_memory = self
            .optional_reservation
            .try_grow_to(self.optional_reservation.bytes() + BLOCK_BYTES, BufferKind::Optional)
            .is_ok();
        let file_block = if has_memory { None } else { self.write_tail().ok() };
        if !has_memory && file_block.is_none() {
            self.reserve_required(BLOCK_BYTES);
        }
        self.blocks.push(file_block.unwrap_or_else(|| SpoolBlock::Memory(Bytes::copy_from_slice(&self.tail))));
        self.tail.clear();
    }

    fn write_tail(&mut self) -> io::Result<SpoolBlock> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(Box::new(SpoolFile::create(&self.directory)?)),
        };
        file.append(self.tail.clone())
    }
}

/// An unnamed file of blocks, each encrypted with its offset as the nonce.
struct SpoolFile {
    file: File,
    key: LessSafeKey,
    /// The offset of the next block. A failed write advances it too, so that no nonce is used twice.
    length: u64,
}

impl SpoolFile {
    fn create(directory: &Path) -> io::Result<Self> {
        let key = UnboundKey::new(&AES_128_GCM, &random::generate_bytes::<16>()).map_err(io::Error::other)?;
        Ok(Self { file: tempfile::tempfile_in(directory)?, key: LessSafeKey::new(key), length: 0 })
    }

    fn append(&mut self, mut bytes: Vec<u8>) -> io::Result<SpoolBlock> {
        let usage = rustix::fs::fstatvfs(&self.file)?;
        let free_bytes = usage.f_bavail.saturating_mul(usage.f_frsize);
        if free_bytes < MIN_FREE_DISK_BYTES || DISK_BYTES.load(Relaxed) >= MAX_DISK_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let offset = self.length;
        self.key.seal_in_place_append_tag(derive_nonce(offset), Aad::empty(), &mut bytes).map_err(io::Error::other)?;
        self.length += bytes.len() as u64;
        DISK_BYTES.fetch_add(bytes.len() as u64, Relaxed);
        self.file.write_all_at(&bytes, offset)?;
        Ok(SpoolBlock::File { offset, length: bytes.len() })
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, offset)?;
        let plaintext = self.key.open_in_place(derive_nonce(offset), Aad::empty(), &mut bytes);
        let plaintext_length = plaintext.map_err(io::Error::other)?.len();
        bytes.truncate(plaintext_length);
        Ok(bytes.into())
    }
}

impl Drop for SpoolFile {
    fn drop(&mut self) {
        DISK_BYTES.fetch_sub(self.length, Relaxed);
    }
}

fn derive_nonce(offset: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..8].copy_from_slice(&offset.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

/// The content of a [`BodySpool`] as an HTTP body. It releases the spool with its last chunk.
#[derive(Default)]
pub struct SpoolBody {
    spool: Option<Arc<BodySpool>>,
    next_index: usize,
}

impl Iterator for SpoolBody {
    type Item = io::Result<Bytes>;

    fn next(&mut self) -> Option<Self::Item> {
        let chunk = self.spool.as_ref()?.read_chunk(self.next_index);
        self.next_index += 1;
        self.spool.take_if(|spool| self.next_index == spool.count_chunks());
        Some(chunk)
    }
}

impl Body for SpoolBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Poll::Ready(self.next().map(|chunk| Ok(Frame::data(chunk?))))
    }

    fn is_end_stream(&self) -> bool {
        self.spool.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overflow_is_encrypted_in_unnamed_file_and_reads_back() {
        let directory = tempfile::tempdir().unwrap();
        let mut spool = BodySpool::new(&directory.path().into());
        let chunk = b"private text ".repeat(100_000);
        let chunk_count = 80;
        for _ in 0..chunk_count {
            spool.push(chunk.clone().into());
        }
        assert!(!spool.is_full());

        let mut stored = vec![0; BLOCK_BYTES];
        spool.file.as_ref().unwrap().file.read_exact_at(&mut stored, 0).unwrap();
        assert_eq!(memchr::memmem::find(&stored, b"private"), None);
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);

        let chunks: Vec<_> = Arc::new(spool).to_body().map(Result::unwrap).collect();
        assert!(chunks.concat() == chunk.repeat(chunk_count));
    }
}
