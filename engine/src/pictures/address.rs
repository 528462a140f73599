//! Which addresses a client may have the engine dial. Nothing here touches a network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use url::Host;

/// The IPv4 networks that the internet does not route, by IANA's registry of special-purpose addresses.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    // Not in the registry: Azure's virtual machines reach their host there.
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

/// The hosts that an operator has named, spelled as in a URL.
#[derive(Clone, Debug)]
pub(super) struct Domains(Vec<String>);

impl Domains {
    pub fn new(names: &[String]) -> Result<Self, String> {
        let spell = |name: &String| {
            let host = name.parse().map(Host::Ipv6).or_else(|_| Host::parse(name)).ok().filter(|_| !name.contains('*'));
            let problem =
                || format!("{name:?} is no host; give a name or an address, without a scheme, a port or a `*`");
            host.map(|host| host.to_string()).ok_or_else(problem)
        };
        names.iter().map(spell).collect::<Result<_, _>>().map(Self)
    }

    /// Whether a host may be looked up at all.
    pub fn may_look_up(&self, host: &str) -> bool {
        self.0.is_empty() || self.names(host)
    }

    /// Whether a host may be dialled at one of its addresses.
    pub fn may_dial(&self, host: &str, address: IpAddr) -> bool {
        self.names(host) || self.0.is_empty() && is_public(address)
    }

    fn names(&self, host: &str) -> bool {
        self.0.iter().any(|name| name.eq_ignore_ascii_case(host))
    }
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_public_v4(address),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    let is_within = |(network, bits)| (address.to_bits() ^ u32::from_be_bytes(network)).leading_zeros() >= bits;
    !SPECIAL_V4.into_iter().any(is_within)
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    let carried = |high: u16, low: u16| is_public_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)));
    match address.segments() {
        // A mapped address, NAT64 and 6to4 all lead to the IPv4 address that they carry.
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            carried(high, low)
        }
        // Teredo and other protocols' own, and those for documentation.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn domains(names: &[&str]) -> Result<Domains, String> {
        Domains::new(&names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>())
    }

    #[test]
    fn without_names_only_public_addresses_are_dialled() {
        let may_dial = |address: &str| domains(&[]).unwrap().may_dial("example.org", address.parse().unwrap());
        let inner = "0.0.0.0 10.1.2.3 100.64.0.1 100.127.255.255 127.0.0.1 127.255.0.9 169.254.7.7 172.16.0.1 \
            172.31.255.255 192.168.1.1 198.19.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 \
            ::ffff:127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1::1 2001::1 2001:db8::1 fc00::1 fd00::7 \
            fe80::1 fec0::1 ff02::1";
        let public = "1.2.3.4 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 \
            223.255.255.255 ::ffff:1.2.3.4 64:ff9b::1.2.3.4 2002:102:304::1 2001:200::1 2a00::1";
        assert_eq!(inner.split(' ').find(|address| may_dial(address)), None);
        assert_eq!(public.split(' ').find(|address| !may_dial(address)), None);
    }

    #[test]
    fn names_let_their_hosts_through_at_any_address_and_no_others() {
        let domains = domains(&["Store.Example", "::1", "bücher.example"]).unwrap();
        let verdicts = |host| {
            let [inner, public] = [[10, 0, 0, 1], [1, 2, 3, 4]].map(|address| domains.may_dial(host, address.into()));
            [domains.may_look_up(host), inner, public]
        };
        for host in ["store.example", "STORE.example", "[::1]", "xn--bcher-kva.example"] {
            assert_eq!(verdicts(host), [true; 3], "{host}");
        }
        for host in ["a.store.example", "store.example.org", "example", "10.0.0.1", ""] {
            assert_eq!(verdicts(host), [false; 3], "{host}");
        }
    }

    #[test]
    fn a_name_that_could_match_no_host_is_refused() {
        for name in ["https://a.example", "a.example:80", "*.example", "10.0.0.0/8", ""] {
            assert!(domains(&[name]).is_err(), "{name}");
        }
    }
}
