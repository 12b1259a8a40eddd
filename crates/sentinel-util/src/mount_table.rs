//! The mount table of this process, from `/proc/self/mountinfo`.

use std::{ffi::OsString, fs, io, os::unix::ffi::OsStringExt, path::PathBuf};

/// One entry of the mount table.
pub struct MountEntry {
    /// The device number, as `MAJOR:MINOR`.
    pub device: String,
    /// The directory of the file system that is mounted.
    pub root: PathBuf,
    /// The mount point.
    pub mount_point: PathBuf,
    /// The file system type, such as `ext4` or `fuse.sshfs`.
    pub filesystem_type: String,
}

/// Reads the mount table. It fails on a system without Linux's procfs.
pub fn read_mounts() -> io::Result<Vec<MountEntry>> {
    Ok(fs::read("/proc/self/mountinfo")?.split(|&byte| byte == b'\n').filter_map(parse_mount).collect())
}

/// Parses one `line` of `mountinfo`, whose format proc_pid_mountinfo(5) defines.
fn parse_mount(line: &[u8]) -> Option<MountEntry> {
    let mut fields = line.split(|&byte| byte == b' ').skip(2);
    let device = String::from_utf8_lossy(fields.next()?).into_owned();
    let root = unescape_path(fields.next()?);
    let mount_point = unescape_path(fields.next()?);
    let filesystem_type = String::from_utf8_lossy(fields.skip_while(|&field| field != b"-").nth(1)?).into_owned();
    Some(MountEntry { device, root, mount_point, filesystem_type })
}

/// Decodes a path `field`, in which the kernel writes white space and backslashes as `\` and three octal digits.
fn unescape_path(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |value, digit| value << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
