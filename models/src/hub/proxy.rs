//! Which proxy a request goes through. The HTTP library's own choice ignores the scheme of the address.

use std::net::IpAddr;

use ureq::Proxy;
use url::Url;

use super::HubVariables;
use crate::{Error, Result};

pub(super) fn choose(variables: &HubVariables, url: &Url) -> Result<Option<Proxy>> {
    let exemptions = variables.get(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
    if exemptions.split([',', ' ']).any(|entry| exempts(&entry.to_lowercase(), url)) {
        return Ok(None);
    }
    let own = format!("{}_proxy", url.scheme());
    for name in [&own, &own.to_uppercase(), "all_proxy", "ALL_PROXY"] {
        if let Some(address) = variables.get(&[name]) {
            // The address is not quoted, as it may hold a password.
            let proxy = Proxy::new(address).map_err(|_| Error::new(format_args!("{name} is not a proxy's address")))?;
            return Ok(Some(proxy));
        }
    }
    Ok(None)
}

/// Whether an entry of `NO_PROXY` covers `url`: `*`, an address, a network, or a domain with or without a port.
fn exempts(entry: &str, url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    if let Ok(address) = host.trim_matches(['[', ']']).parse()
        && is_in_network(address, entry) == Some(true)
    {
        return true;
    }
    let domain = entry.trim_start_matches(['*', '.']);
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let is_in_domain = |name: &str| name == domain || name.ends_with(&format!(".{domain}"));
    entry == "*" || !domain.is_empty() && (is_in_domain(host) || is_in_domain(&with_port))
}

/// Nothing if `network` is neither an address nor a range such as `10.0.0.0/8`, of the same family as `address`.
fn is_in_network(address: IpAddr, network: &str) -> Option<bool> {
    let Some((first, prefix)) = network.split_once('/') else { return Some(network.parse() == Ok(address)) };
    let shared_bits = match (address, first.parse().ok()?) {
        (IpAddr::V4(address), IpAddr::V4(first)) => (address.to_bits() ^ first.to_bits()).leading_zeros(),
        (IpAddr::V6(address), IpAddr::V6(first)) => (address.to_bits() ^ first.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(shared_bits >= prefix.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_takes_domains_ports_addresses_and_networks() {
        for (entry, url, expected) in [
            ("*", "https://hub.example", true),
            ("example", "https://hub.example", true),
            (".hub.example", "https://hub.example", true),
            ("*.example", "https://hub.example:8443", true),
            ("ub.example", "https://hub.example", false),
            ("hub.example:443", "https://hub.example", true),
            ("hub.example:80", "https://hub.example", false),
            ("", "https://hub.example.", false),
            ("192.0.2.0/24", "http://192.0.2.7:81", true),
            ("192.0.2.0/30", "http://192.0.2.7", false),
            ("::1", "http://[::1]:81", true),
            ("2001:db8::/32", "http://[2001:db8::5]", true),
            ("::/0", "http://192.0.2.7", false),
        ] {
            assert_eq!(exempts(entry, &url.parse().unwrap()), expected, "{entry} for {url}");
        }
    }
}
