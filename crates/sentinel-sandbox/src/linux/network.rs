//! Configures the sandbox's network: a loopback interface with the listeners on it, and no route to any other host.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, listen, recv, send, socket_with};
use sentinel_util::localhost::is_localhost_or_subdomain;

use super::{
    dns::{CAPTURE_ADDRESS, SandboxDnsServer},
    error_context::{SandboxResultExt, build_config_error},
};
use crate::{CONTROL_ADDRESS, PROXY_ADDRESS, SandboxConfig, SandboxError, SandboxListenerKind, SandboxSetupStep};

/// The ports on which direct connections from clients that ignore the proxy variables are intercepted.
const CAPTURED_PORTS: [u16; 2] = [80, 443];
/// The kernel lowers this to `net.core.somaxconn` if that is smaller.
const LISTEN_BACKLOG: i32 = 4096;
/// The index of the loopback interface in every network namespace.
const LOOPBACK_INTERFACE_INDEX: u32 = 1;
const LOCALHOST_ADDRESSES: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Brings up the network, and returns the listeners that `config` requires and the DNS server.
pub(super) fn configure_network(
    config: &SandboxConfig,
) -> Result<(Vec<(SandboxListenerKind, TcpListener)>, SandboxDnsServer), SandboxError> {
    bring_up_loopback().with_step(SandboxSetupStep::Network)?;
    // With AI_ADDRCONFIG, glibc returns no IPv4 results unless an address other than 127.0.0.1 is configured.
    add_address((*PROXY_ADDRESS.ip()).into()).with_step(SandboxSetupStep::Network)?;

    let mut addresses_by_name = HashMap::new();
    let mut listeners = Vec::new();
    let mut used_addresses = HashSet::new();
    for (kind, address) in assign_listener_addresses(config, &mut addresses_by_name) {
        if !used_addresses.insert(address) {
            continue;
        }
        match bind_listener(address) {
            Ok(listener) => listeners.push((kind, listener)),
            // IPv6 may be disabled, in which case clients use 127.0.0.1.
            Err(_) if address.ip() == Ipv6Addr::LOCALHOST => {}
            Err(error) => {
                let hint = "Allow only ports from 1 to 65535, and only addresses of single hosts.";
                return Err(build_config_error(SandboxSetupStep::Listeners, format!("{address}: {error}"), hint));
            }
        }
    }
    let dns_server = SandboxDnsServer::bind(addresses_by_name).with_step(SandboxSetupStep::Network)?;
    Ok((listeners, dns_server))
}

/// Returns the address of each listener, in order of precedence.
///
/// A raw TCP stream does not identify its destination, so each allowed host name gets a dedicated address, which is
/// recorded in `addresses_by_name`.
fn assign_listener_addresses(
    config: &SandboxConfig,
    addresses_by_name: &mut HashMap<String, Ipv4Addr>,
) -> Vec<(SandboxListenerKind, SocketAddr)> {
    let mut listeners = vec![
        (SandboxListenerKind::Proxy, PROXY_ADDRESS.into()),
        (SandboxListenerKind::Control, CONTROL_ADDRESS.into()),
    ];
    for &port in &config.allowed_local_ports {
        listeners.extend(LOCALHOST_ADDRESSES.map(|ip| (SandboxListenerKind::Local { port }, (ip, port).into())));
    }

    let mut captured_ips = vec![IpAddr::from(CAPTURE_ADDRESS)];
    for (host, port) in &config.allowed_tcp_endpoints {
        for ip in assign_host_addresses(host, addresses_by_name) {
            listeners.push((SandboxListenerKind::Tcp { host: host.clone(), port: *port }, (ip, *port).into()));
            if !LOCALHOST_ADDRESSES.contains(&ip) {
                captured_ips.push(ip);
            }
        }
    }
    for ip in captured_ips {
        listeners.extend(CAPTURED_PORTS.map(|port| (SandboxListenerKind::Capture { port }, (ip, port).into())));
    }
    listeners
}

/// Returns the addresses at which the command reaches `host`, and adds a new name to `addresses_by_name`.
fn assign_host_addresses(host: &str, addresses_by_name: &mut HashMap<String, Ipv4Addr>) -> Vec<IpAddr> {
    let name = host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
    if let Ok(ip) = name.parse::<IpAddr>() {
        return vec![ip.to_canonical()];
    }
    if is_localhost_or_subdomain(&name) {
        return LOCALHOST_ADDRESSES.to_vec();
    }
    let next_address = Ipv4Addr::from_bits(CAPTURE_ADDRESS.to_bits() + 1 + addresses_by_name.len() as u32);
    vec![(*addresses_by_name.entry(name).or_insert(next_address)).into()]
}

fn bind_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let ip = address.ip();
    if address.port() == 0 || ip.is_unspecified() || ip.is_multicast() {
        return Err(io::Error::other("this is not a valid destination"));
    }
    if !ip.is_loopback() {
        add_address(ip)?;
    }
    let listener = TcpListener::bind(address)?;
    listen(&listener, LISTEN_BACKLOG)?;
    Ok(listener)
}

fn bring_up_loopback() -> io::Result<()> {
    // `ifinfomsg`: family and type, index, flags, and the mask of flags to change.
    let up_flag = libc::IFF_UP as u32;
    send_netlink_request(
        libc::RTM_NEWLINK,
        0,
        [0, LOOPBACK_INTERFACE_INDEX, up_flag, up_flag].map(u32::to_ne_bytes).as_flattened(),
    )
}

/// Adds `ip` to the loopback interface.
fn add_address(ip: IpAddr) -> io::Result<()> {
    let (family, octets) = match ip {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
    };
    // `ifaddrmsg`: family, prefix length, flags, scope and index. Then one attribute: length, type and the address.
    let mut body = vec![family as u8, octets.len() as u8 * 8, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
    body.extend(LOOPBACK_INTERFACE_INDEX.to_ne_bytes());
    body.extend([4 + octets.len() as u16, libc::IFA_LOCAL].map(u16::to_ne_bytes).as_flattened());
    body.extend(octets);
    send_netlink_request(libc::RTM_NEWADDR, libc::NLM_F_CREATE | libc::NLM_F_REPLACE, &body)
}

/// Sends one rtnetlink(7) message, and waits for its acknowledgement.
fn send_netlink_request(message_type: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
    let mut message = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes().to_vec();
    message.extend(
        [message_type, (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16].map(u16::to_ne_bytes).as_flattened(),
    );
    message.resize(HEADER_BYTES, 0);
    message.extend(body);

    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    send(&socket, &message, SendFlags::empty())?;
    let mut response = [0; HEADER_BYTES + size_of::<i32>()];
    recv(&socket, &mut response, RecvFlags::empty())?;
    // `nlmsgerr` follows the header and starts with the error code.
    let error_bytes = *response.last_chunk().expect("the buffer is longer than the error code");
    match i32::from_ne_bytes(error_bytes) {
        0 => Ok(()),
        negative_errno => Err(io::Error::from_raw_os_error(-negative_errno)),
    }
}
