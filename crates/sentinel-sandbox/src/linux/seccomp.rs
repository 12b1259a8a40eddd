//! A seccomp filter for the system calls that bypass namespaces: terminal input injection, and sockets such as vsock.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// The system call numbers of one ABI. A process may use any ABI that its kernel supports.
struct SyscallAbi {
    audit_arch: u32,
    ioctl: u32,
    socket: u32,
    /// `socketcall` takes its arguments from memory, which a filter cannot read.
    socketcall: Option<u32>,
}

/// The ABIs of x86-64, i386, AArch64, Arm and RISC-V 64, all little-endian.
const SYSCALL_ABIS: [SyscallAbi; 5] = [
    SyscallAbi { audit_arch: 0xc000_003e, ioctl: 16, socket: 41, socketcall: None },
    SyscallAbi { audit_arch: 0x4000_0003, ioctl: 54, socket: 359, socketcall: Some(102) },
    SyscallAbi { audit_arch: 0xc000_00b7, ioctl: 29, socket: 198, socketcall: None },
    SyscallAbi { audit_arch: 0x4000_0028, ioctl: 54, socket: 281, socketcall: None },
    SyscallAbi { audit_arch: 0xc000_00f3, ioctl: 29, socket: 198, socketcall: None },
];
const IS_SUPPORTED_ARCH: bool = cfg!(all(
    target_endian = "little",
    any(
        target_arch = "x86_64",
        target_arch = "x86",
        target_arch = "aarch64",
        target_arch = "arm",
        target_arch = "riscv64"
    )
));

/// The number of `io_uring_setup`, which is the same in every ABI. It is blocked because `io_uring` can open sockets
/// without passing the filter. Programs that use it fall back to ordinary system calls.
const IO_URING_SETUP: u32 = 425;
/// The lowest system call number of the x32 ABI, which is blocked entirely.
const FIRST_X32_SYSCALL: u32 = 0x4000_0000;
/// The first argument with which `socketcall` creates a socket.
const SOCKETCALL_SOCKET: u32 = 1;
const TERMINAL_INJECTION_IOCTLS: [u32; 2] = [libc::TIOCSTI as u32, libc::TIOCLINUX as u32];
/// The address families that a network namespace isolates, or that have no network access.
const ALLOWED_SOCKET_FAMILIES: [i32; 6] =
    [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK, libc::AF_PACKET, libc::AF_ALG];

// Offsets in `seccomp_data`. The kernel reads only the low half of these arguments, so the filter does the same.
const SYSCALL_NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const FIRST_ARGUMENT_OFFSET: u32 = 16;
const SECOND_ARGUMENT_OFFSET: u32 = 24;

const RETURN_ALLOW: sock_filter = build_instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0);

/// Installs the filter for this process and its descendants.
pub(super) fn install_filter() -> io::Result<()> {
    if !IS_SUPPORTED_ARCH {
        return Err(io::Error::other(format!("there is no system call filter for {}", std::env::consts::ARCH)));
    }
    let mut filter = vec![load_word(ARCH_OFFSET)];
    filter.extend(SYSCALL_ABIS.iter().flat_map(|abi| branch_if_equal(abi.audit_arch, &build_abi_rules(abi))));
    filter.push(return_errno(libc::ENOSYS));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: `program` describes `filter`, and the kernel copies both before it returns.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::c_ulong::from(libc::SECCOMP_MODE_FILTER), &program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn build_abi_rules(abi: &SyscallAbi) -> Vec<sock_filter> {
    let reject_family = return_errno(libc::EAFNOSUPPORT);
    let mut rules = vec![
        load_word(SYSCALL_NUMBER_OFFSET),
        build_instruction(BPF_JMP | BPF_JGE, FIRST_X32_SYSCALL, 1),
        return_errno(libc::ENOSYS),
    ];
    rules.extend(branch_if_equal(IO_URING_SETUP, &[return_errno(libc::ENOSYS)]));
    rules.extend(branch_if_equal(
        abi.ioctl,
        &match_argument(SECOND_ARGUMENT_OFFSET, &TERMINAL_INJECTION_IOCTLS, return_errno(libc::EPERM), RETURN_ALLOW),
    ));
    rules.extend(branch_if_equal(
        abi.socket,
        &match_argument(
            FIRST_ARGUMENT_OFFSET,
            &ALLOWED_SOCKET_FAMILIES.map(i32::cast_unsigned),
            RETURN_ALLOW,
            reject_family,
        ),
    ));
    if let Some(socketcall) = abi.socketcall {
        rules.extend(branch_if_equal(
            socketcall,
            &match_argument(FIRST_ARGUMENT_OFFSET, &[SOCKETCALL_SOCKET], reject_family, RETURN_ALLOW),
        ));
    }
    rules.push(RETURN_ALLOW);
    rules
}

/// Returns instructions that yield `on_match` if the argument at `offset` is one of `values`, and `on_mismatch` if not.
fn match_argument(offset: u32, values: &[u32], on_match: sock_filter, on_mismatch: sock_filter) -> Vec<sock_filter> {
    let comparisons = values.iter().flat_map(|&value| branch_if_equal(value, &[on_match]));
    [load_word(offset)].into_iter().chain(comparisons).chain([on_mismatch]).collect()
}

/// Returns instructions that run `block` if the loaded word equals `value`. `block` must end in a return instruction.
fn branch_if_equal(value: u32, block: &[sock_filter]) -> Vec<sock_filter> {
    let length = u8::try_from(block.len()).expect("the longest block has about thirty instructions");
    [&[build_instruction(BPF_JMP | BPF_JEQ, value, length)], block].concat()
}

fn load_word(offset: u32) -> sock_filter {
    build_instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0)
}

fn return_errno(errno: i32) -> sock_filter {
    build_instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(), 0)
}

const fn build_instruction(code: u32, operand: u32, skip_if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k: operand }
}
