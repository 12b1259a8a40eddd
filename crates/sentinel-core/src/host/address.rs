//! Classifies the IP addresses that reach this machine, its local network or a cloud metadata service.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Returns the name of the non-public range that contains `ip`, or `None` if `ip` is public.
pub fn classify_private_address(ip: IpAddr) -> Option<&'static str> {
    match ip.to_canonical() {
        IpAddr::V4(ip) => classify_private_ipv4(ip),
        IpAddr::V6(ip) => classify_private_ipv6(ip),
    }
}

fn classify_private_ipv4(ip: Ipv4Addr) -> Option<&'static str> {
    Some(match ip.octets() {
        [127 | 0, ..] => "loopback",
        // 168.63.129.16 is Azure's host agent, although it is in a public range.
        [169, 254, 169, 254] | [100, 100, 100, 200] | [168, 63, 129, 16] => "cloud metadata",
        [169, 254, ..] => "link-local",
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => "private",
        [192, 0, 0 | 2, _] | [198, 18 | 19, ..] | [198, 51, 100, _] | [203, 0, 113, _] | [224..=255, ..] => "reserved",
        _ => return None,
    })
}

fn classify_private_ipv6(ip: Ipv6Addr) -> Option<&'static str> {
    let classify_embedded_ipv4 =
        |high: u16, low: u16| classify_private_ipv4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)));
    Some(match ip.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => "loopback",
        // NAT64 and 6to4 addresses are routed to the IPv4 address that they embed.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => return classify_embedded_ipv4(high, low),
        [0xfe80..=0xfebf, ..] => "link-local",
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => "private",
        [0x2001, 0 | 0xdb8, ..] => "reserved",
        [0x2000..=0x3fff, ..] => return None,
        _ => "reserved",
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classifies_addresses() {
        let table = [
            (Some("loopback"), "127.0.0.1 127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 64:ff9b::7f00:1"),
            (Some("cloud metadata"), "169.254.169.254 100.100.100.200 168.63.129.16 2002:a9fe:a9fe::1"),
            (Some("link-local"), "169.254.170.2 fe80::1"),
            (Some("private"), "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 fd00:ec2::254 fec0::1"),
            (
                Some("reserved"),
                "192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 ff02::1 2001::1 ::7f00:1 64:ff9b:1::1",
            ),
            (None, "8.8.8.8 172.15.255.255 172.32.0.0 100.128.0.0 2606:4700::1111 64:ff9b::808:808 ::ffff:1.1.1.1"),
        ];
        for (expected, addresses) in table {
            for address in addresses.split(' ') {
                assert_eq!(classify_private_address(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
