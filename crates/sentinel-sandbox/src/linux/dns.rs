//! A DNS server that resolves every name to an address in the sandbox. No query is forwarded, so DNS cannot leak data.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
};

use sentinel_util::localhost::{is_exact_localhost, is_localhost_or_subdomain};

/// The address that every name resolves to, except loopback names and the hosts of allowed TCP endpoints.
pub(super) const CAPTURE_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 84, 2, 2);
/// The server's address, which is also the resolvers' default when there is no `resolv.conf`. Every response fits in a
/// datagram, so the server does not listen on TCP.
const NAMESERVER_ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// The size of the receive buffer, which fits the header and the longest question. The rest of a query is not needed.
const MAX_QUERY_BYTES: usize = 512;
const HEADER_BYTES: usize = 12;
const MAX_NAME_BYTES: usize = 255;
const MAX_LABEL_BYTES: usize = 63;
const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];
const TTL_SECONDS: u32 = 300;

/// A non-blocking UDP server that the reaper polls.
pub(super) struct SandboxDnsServer {
    socket: UdpSocket,
    /// The lowercase names that have a dedicated address.
    addresses_by_name: HashMap<String, Ipv4Addr>,
}

impl SandboxDnsServer {
    pub(super) fn bind(addresses_by_name: HashMap<String, Ipv4Addr>) -> io::Result<Self> {
        let socket = UdpSocket::bind((NAMESERVER_ADDRESS, 53))?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, addresses_by_name })
    }

    /// Responds to one pending query. A malformed query is dropped.
    pub(super) fn handle_query(&self) {
        let mut query = [0; MAX_QUERY_BYTES];
        let Ok((length, client)) = self.socket.recv_from(&mut query) else { return };
        if let Some(response) = build_response(&query[..length], |name| self.resolve_name(name)) {
            let _ = self.socket.send_to(&response, client);
        }
    }

    fn resolve_name(&self, name: &str) -> Ipv4Addr {
        match self.addresses_by_name.get(name) {
            Some(&address) => address,
            None if is_localhost_or_subdomain(name) => Ipv4Addr::LOCALHOST,
            None => CAPTURE_ADDRESS,
        }
    }

    /// Returns the names and contents of the files in `/etc` that direct every resolver to this server.
    ///
    /// `read_host_file` returns the host's version of a file.
    pub(super) fn render_config_files(&self, read_host_file: impl Fn(&str) -> String) -> [(&'static str, String); 3] {
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        [
            // Without `search .`, the host name's domain would be appended to short names.
            ("resolv.conf", format!("nameserver {NAMESERVER_ADDRESS}\nsearch .\noptions ndots:0\n")),
            ("hosts", render_hosts_file(&read_host_file("hosts"), &hostname, &self.addresses_by_name)),
            ("nsswitch.conf", render_nsswitch_conf(&read_host_file("nsswitch.conf"))),
        ]
    }
}

impl AsFd for SandboxDnsServer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Builds the response to `query` (RFC 1035, section 4.1), or returns `None` if it is malformed.
///
/// A question of type A gets one record, with the address from `resolve_name`. Any other type gets no records.
fn build_response(query: &[u8], resolve_name: impl Fn(&str) -> Ipv4Addr) -> Option<Vec<u8>> {
    let (&[id_high, id_low, flags, _, 0, 1, ..], body) = query.split_first_chunk::<HEADER_BYTES>()? else {
        return None;
    };
    // In a standard query, the response bit and the opcode are zero.
    if flags & 0xf8 != 0 {
        return None;
    }
    let (name, name_bytes) = parse_name(body)?;
    let question = body.get(..name_bytes + TYPE_A_CLASS_IN.len())?;
    let has_record = question.ends_with(&TYPE_A_CLASS_IN);

    // The flags mark an authoritative response with recursion available, and echo the query's "recursion desired" bit.
    let mut response = vec![id_high, id_low, 0x84 | (flags & 1), 0x80, 0, 1, 0, has_record.into(), 0, 0, 0, 0];
    response.extend(question);
    if has_record {
        // The record's name is a compression pointer to the name in the question.
        response.extend([0xc0, HEADER_BYTES as u8]);
        response.extend(TYPE_A_CLASS_IN);
        response.extend(TTL_SECONDS.to_be_bytes());
        response.extend([0, 4]);
        response.extend(resolve_name(&name).octets());
    }
    Some(response)
}

/// Parses the name at the start of `bytes`, and returns it in lower case with its encoded length.
fn parse_name(bytes: &[u8]) -> Option<(String, usize)> {
    let mut labels = Vec::new();
    let mut offset = 0;
    while let label_bytes @ 1.. = usize::from(*bytes.get(offset)?) {
        if label_bytes > MAX_LABEL_BYTES {
            return None;
        }
        let label = bytes.get(offset + 1..offset + 1 + label_bytes)?;
        labels.push(String::from_utf8_lossy(label).to_ascii_lowercase());
        offset += 1 + label_bytes;
    }
    (offset < MAX_NAME_BYTES).then(|| (labels.join("."), offset + 1))
}

/// Returns a hosts file with only the loopback names of `original` and `hostname`, which servers in the sandbox bind
/// to. All other names, and those in `addresses_by_name`, are left to DNS.
fn render_hosts_file(original: &str, hostname: &str, addresses_by_name: &HashMap<String, Ipv4Addr>) -> String {
    let mut entries = vec![("127.0.0.1", "localhost"), ("::1", "localhost")];
    for line in original.lines() {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        if let Some(address) = words.next().filter(|word| word.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())) {
            entries.extend(words.filter(|&name| !is_exact_localhost(name)).map(|name| (address, name)));
        }
    }
    if entries.iter().all(|&(_, name)| name != hostname) {
        entries.push(("127.0.0.1", hostname));
    }
    entries.retain(|(_, name)| !addresses_by_name.contains_key(&name.to_ascii_lowercase()));
    entries.iter().map(|(address, name)| format!("{address} {name}\n")).collect()
}

/// Returns `original` with host lookups limited to files and DNS, which excludes systemd-resolved and mDNS.
fn render_nsswitch_conf(original: &str) -> String {
    let other_lines = original.lines().filter(|line| line.split(':').next().map(str::trim) != Some("hosts"));
    other_lines.chain(["hosts: files dns"]).flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE_QUERY: &[u8] = b"\x12\x34\x01\x00\x00\x01\0\0\0\0\0\0\x02Db\x04test\0\0\x01\0\x01";

    #[test]
    fn echoes_question_and_resolves_name_in_lower_case() {
        let resolve_name = |name: &str| if name == "db.test" { Ipv4Addr::new(127, 1, 2, 3) } else { CAPTURE_ADDRESS };
        let response = build_response(SAMPLE_QUERY, resolve_name).unwrap();
        assert_eq!(response[..8], *b"\x12\x34\x85\x80\0\x01\0\x01");
        assert_eq!(response[HEADER_BYTES..SAMPLE_QUERY.len()], SAMPLE_QUERY[HEADER_BYTES..]);
        assert!(response.ends_with(&[0, 4, 127, 1, 2, 3]));
    }

    #[test]
    fn drops_truncated_query_and_does_not_panic_on_corrupt_query() {
        for index in 0..SAMPLE_QUERY.len() {
            assert_eq!(build_response(&SAMPLE_QUERY[..index], |_| CAPTURE_ADDRESS), None);
            for byte in 0..=u8::MAX {
                let mut query = SAMPLE_QUERY.to_vec();
                query[index] = byte;
                build_response(&query, |_| CAPTURE_ADDRESS);
            }
        }
    }

    #[test]
    fn hosts_file_keeps_only_loopback_names() {
        let original = "127.0.0.1 localhost app.test DB.test # note\n192.0.2.1 far.test box\n";
        let text = render_hosts_file(original, "box", &HashMap::from([("db.test".into(), CAPTURE_ADDRESS)]));
        assert_eq!(text, "127.0.0.1 localhost\n::1 localhost\n127.0.0.1 app.test\n127.0.0.1 box\n");
    }
}
