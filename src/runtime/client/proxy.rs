//! Chooses the proxy for a server from the environment. Users set these variables for Go programs, so Go's rules apply.

use std::net::IpAddr;

use http::Uri;

/// Returns the proxy's URL, or `None` for a direct connection. `variable` looks a name up in the environment.
pub(crate) fn choose(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let setting = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|value| !value.is_empty())
    };
    let (name, usual_port) =
        if server.scheme_str() == Some("http") { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
    let proxy = setting(name)?;
    let host = unbracketed(server.host()?).to_lowercase();
    let address = host.parse().ok().map(|address: IpAddr| address.to_canonical());
    let destination = Destination { host, address, port: server.port_u16().unwrap_or(usual_port) };
    let exceptions = setting("NO_PROXY").unwrap_or_default().to_lowercase();
    let is_direct =
        destination.is_local() || exceptions.split(',').any(|entry| destination.is_covered_by(entry.trim()));
    (!is_direct).then(|| if proxy.contains("://") { proxy } else { format!("http://{proxy}") })
}

struct Destination {
    host: String,
    address: Option<IpAddr>,
    port: u16,
}

impl Destination {
    fn is_local(&self) -> bool {
        self.host == "localhost" || self.address.is_some_and(|address| address.is_loopback())
    }

    /// Whether an entry of `NO_PROXY` matches. An invalid entry matches nothing.
    fn is_covered_by(&self, entry: &str) -> bool {
        if entry == "*" {
            return true;
        }
        if let Some((network, bits)) = entry.split_once('/') {
            return self.is_in(network, bits) == Some(true);
        }
        let (host, port) = match entry.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => (unbracketed(host), port),
            _ => (entry, ""),
        };
        let is_host = match (self.address, host.strip_prefix("*.").or_else(|| host.strip_prefix('.'))) {
            (Some(own), _) => host.parse().is_ok_and(|address: IpAddr| address.to_canonical() == own),
            (None, Some(domain)) => self.is_below(domain),
            (None, None) => !host.is_empty() && (self.host == host || self.is_below(host)),
        };
        is_host && (port.is_empty() || port == self.port.to_string())
    }

    fn is_below(&self, domain: &str) -> bool {
        self.host.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
    }

    fn is_in(&self, network: &str, bits: &str) -> Option<bool> {
        let (shared, length) = match (self.address?, network.parse().ok()?) {
            (IpAddr::V4(own), IpAddr::V4(other)) => ((own.to_bits() ^ other.to_bits()).leading_zeros(), 32),
            (IpAddr::V6(own), IpAddr::V6(other)) => ((own.to_bits() ^ other.to_bits()).leading_zeros(), 128),
            _ => return None,
        };
        bits.parse().ok().filter(|bits: &u32| *bits <= length).map(|bits| shared >= bits)
    }
}

fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, environment: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| environment.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        choose(&server.parse().unwrap(), variable)
    }

    #[test]
    fn no_proxy_covers_what_it_does_in_go() {
        for (no_proxy, host, is_direct) in [
            ("", "example.com", false),
            (",", "example.com.", false),
            ("a.test,, Example.com ,", "EXAMPLE.com", true),
            ("example.com", "api.eu.example.com:6443", true),
            ("example.com", "badexample.com", false),
            (".example.com", "api.example.com", true),
            (".example.com", "example.com", false),
            ("*.example.com", "api.example.com", true),
            ("*.example.com", "example.com", false),
            ("example.com:6443", "api.example.com:6443", true),
            ("example.com:6443", "example.com", false),
            ("example.com:443", "example.com", true),
            (":443", "example.com", false),
            ("a.test,*", "192.0.2.1", true),
            ("192.0.2.1", "192.0.2.1:6443", true),
            ("192.0.2.1:443", "192.0.2.1:6443", false),
            ("2.1", "192.0.2.1", false),
            ("192.0.2.9/25", "192.0.2.127", true),
            ("192.0.2.9/25", "192.0.2.128", false),
            ("192.0.2.1/33,http://a,::/0", "192.0.2.1", false),
            ("0.0.0.0/0", "example.com", false),
            ("2001:db8::/32", "[2001:db8::1]:6443", true),
            ("2001:DB8:0::1", "[2001:db8::1]", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]", false),
            ("", "localhost:6443", true),
            ("", "127.3.2.1", true),
            ("", "[::1]", true),
        ] {
            let proxy = chosen(&format!("https://{host}"), &[("HTTPS_PROXY", "p:1"), ("NO_PROXY", no_proxy)]);
            assert_eq!(proxy.is_none(), is_direct, "{no_proxy:?} and {host}");
        }
    }

    #[test]
    fn each_scheme_has_its_variable_and_capitals_come_first() {
        let all =
            [("HTTPS_PROXY", "socks5://a"), ("https_proxy", "b"), ("HTTP_PROXY", ""), ("http_proxy", "c:1")];
        assert_eq!(chosen("https://example.com", &all).unwrap(), "socks5://a");
        assert_eq!(chosen("http://example.com", &all).unwrap(), "http://c:1");
        assert_eq!(chosen("http://example.com", &all[..2]), None);
        assert_eq!(chosen("https://example.com", &[all[1], ("no_proxy", "example.com")]), None);
    }
}
