//! Reads a file for scanning: decodes UTF-16, removes the byte order mark and converts CRLF to LF.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::Path,
};

use memchr::{memchr, memmem};

use super::{ScanSkipReason, report::ScanSkipDetail, rules::ScanRules};

const MAX_FILE_BYTES: u64 = 32 << 20;
/// The number of bytes read before deciding whether a file is text.
const HEAD_BYTES: u64 = 64 << 10;
/// As in git, a file is binary if this many leading bytes contain a NUL.
const BINARY_SNIFF_BYTES: usize = 8000;

/// The content of a file, prepared for scanning.
pub(crate) struct ScanFileContent<'a> {
    /// The normalized text, which is not necessarily valid UTF-8.
    pub text: &'a [u8],
    /// For a file with a UTF-16 byte order mark, the raw bytes after it. A shell executes those without decoding them.
    pub undecoded_bytes: Option<Vec<u8>>,
    /// Why the end of the file was not read.
    pub truncation: Option<ScanSkipDetail>,
}

/// Reads `path` under `root` into `buffer`. The error says why the file is skipped.
pub(crate) fn read_content<'a>(
    root: &Path,
    path: &Path,
    rules: &ScanRules,
    buffer: &'a mut Vec<u8>,
) -> Result<ScanFileContent<'a>, ScanSkipDetail> {
    // The path may have become a pipe or a symbolic link since it was listed.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(root.join(path))?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(ScanSkipReason::SpecialFile.into());
    }

    let mut length = fill_buffer(&file, buffer, 0, metadata.len().min(HEAD_BYTES))?;
    let head = &buffer[..length.min(BINARY_SNIFF_BYTES)];
    let is_utf16 = matches!(head, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    // A stray NUL must not hide content that an agent or a shell would still read.
    if !is_utf16
        && memchr(0, head).is_some()
        && !rules.classify_file(path.as_os_str().as_bytes(), head).is_script_or_agent_config()
    {
        return Err(ScanSkipReason::Binary.into());
    }

    length = fill_buffer(&file, buffer, length, metadata.len().min(MAX_FILE_BYTES))?;
    let mut undecoded_bytes = None;
    if is_utf16 {
        let decode_unit = if buffer[0] == 0xff { u16::from_le_bytes } else { u16::from_be_bytes };
        let units: Vec<_> = buffer[..length].as_chunks().0.iter().copied().map(decode_unit).collect();
        undecoded_bytes = Some(normalize_line_endings(&mut buffer[2..length]).to_vec());
        *buffer = String::from_utf16_lossy(&units).into_bytes();
        length = buffer.len();
    }
    let text = normalize_text(&mut buffer[..length]);
    let truncation = (metadata.len() > MAX_FILE_BYTES).then(|| ScanSkipDetail {
        reason: ScanSkipReason::TooLarge,
        cause: Some(format!("only the first {} MiB were read", MAX_FILE_BYTES >> 20)),
    });
    Ok(ScanFileContent { text, undecoded_bytes, truncation })
}

/// Converts CRLF to LF in place, and strips a UTF-8 byte order mark.
pub(crate) fn normalize_text(text: &mut [u8]) -> &[u8] {
    let text = normalize_line_endings(text);
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Reads from `file` until `buffer` holds `target_length` bytes or the file ends, and returns the new length. The
/// buffer never shrinks, so it rarely has to be zeroed.
fn fill_buffer(mut file: &File, buffer: &mut Vec<u8>, mut length: usize, target_length: u64) -> io::Result<usize> {
    let target_length = target_length as usize;
    buffer.resize(buffer.len().max(target_length), 0);
    while length < target_length {
        match file.read(&mut buffer[length..target_length])? {
            0 => break,
            byte_count => length += byte_count,
        }
    }
    Ok(length)
}

/// Converts CRLF to LF in place, and returns the shortened text.
fn normalize_line_endings(text: &mut [u8]) -> &[u8] {
    let Some(mut write_offset) = memchr(b'\r', text) else { return text };
    let finder = memmem::Finder::new(b"\r\n");
    let mut read_offset = write_offset;
    while read_offset < text.len() {
        let end = finder.find(&text[read_offset..]).map_or(text.len(), |length| read_offset + length);
        text.copy_within(read_offset..end, write_offset);
        write_offset += end - read_offset;
        read_offset = end + 1;
    }
    &text[..write_offset]
}
