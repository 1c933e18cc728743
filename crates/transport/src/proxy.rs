//! The proxy variables, read as Go reads them, since manifests were written for Go programs.

use std::{env, net::IpAddr};

use ipnet::IpNet;
use reqwest::Url;

/// `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`.
pub struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    no_proxy: String,
}

impl Proxies {
    /// Reads the process's environment.
    pub fn from_env() -> Self {
        Self::read(|name| env::var(name).ok())
    }

    fn read(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name: &str| {
            let values = [lookup(name), lookup(&name.to_lowercase())];
            values.into_iter().flatten().find(|value| !value.is_empty())
        };
        let proxy = |name: &str| {
            let url = parse_proxy(&variable(name)?);
            if url.is_none() {
                // The value is left out, because it may hold a password.
                tracing::warn!("{name} is not a URL, so no proxy is used");
            }
            url
        };
        Self {
            http: proxy("HTTP_PROXY"),
            https: proxy("HTTPS_PROXY"),
            no_proxy: variable("NO_PROXY").unwrap_or_default().to_lowercase(),
        }
    }

    /// The proxy through which `target` is reached, if there is one.
    pub fn route(&self, target: &Url) -> Option<Url> {
        let proxy = match target.scheme() {
            "https" => self.https.as_ref()?,
            "http" => self.http.as_ref()?,
            _ => return None,
        };
        let host = target.host_str()?.trim_matches(['[', ']']);
        let port = target.port_or_known_default()?.to_string();
        let is_local = host == "localhost" || parse_ip(host).is_some_and(|ip| ip.is_loopback());
        let mut entries = self.no_proxy.split(',').map(str::trim);
        let is_direct = is_local || entries.any(|entry| covers(entry, host, &port));
        (!is_direct).then(|| proxy.clone())
    }
}

fn parse_proxy(value: &str) -> Option<Url> {
    match value.contains("://") {
        true => value.parse().ok(),
        false => format!("http://{value}").parse().ok(),
    }
}

fn parse_ip(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

/// Whether one entry of `NO_PROXY` applies. An entry that makes no sense applies to nothing.
fn covers(entry: &str, host: &str, port: &str) -> bool {
    let ip = parse_ip(host);
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return ip.is_some_and(|ip| network.contains(&ip));
    }
    // The colons of an IPv6 address without brackets mark no port.
    let (name, only_port) = match entry.rsplit_once(':') {
        Some((name, port)) if name.ends_with(']') || !name.contains(':') => {
            (name.trim_matches(['[', ']']), port)
        }
        _ => (entry, ""),
    };
    if name.is_empty() || !(only_port.is_empty() || only_port == port) {
        return false;
    }
    if let Some(named) = parse_ip(name) {
        return ip == Some(named);
    }
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(parent) => ip.is_none() && host.ends_with(&format!(".{parent}")),
        None => ip.is_none() && (host == name || host.ends_with(&format!(".{name}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(variables: &[(&str, &str)], target: &str) -> Option<String> {
        let lookup = |name: &str| Some(variables.iter().find(|v| v.0 == name)?.1.to_owned());
        let proxy = Proxies::read(lookup).route(&target.parse().unwrap());
        proxy.map(String::from)
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (no_proxy, host, is_direct) in [
            ("a.test,", "a.test", true),
            (",,b.test,, A.Test ", "api.a.test", true),
            (",", "a.test", false),
            ("a.test", "not-a.test", false),
            (".a.test", "a.test", false),
            (".a.test", "api.a.test", true),
            ("*.a.test", "api.a.test", true),
            ("*.a.test", "a.test", false),
            ("b.test,*", "192.0.2.1", true),
            ("a.test:443", "a.test", true),
            ("a.test:443", "a.test:6443", false),
            ("192.0.2.7/24", "192.0.2.1:6443", true),
            ("192.0.2.1:6443", "192.0.2.1:6443", true),
            ("192.0.2.1:6443", "192.0.2.1", false),
            ("2001:db8::1", "[2001:db8:0::1]:6443", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("2001:db8::/32", "[2001:db8::1]", true),
            (":443,<local>,192.0.2.*,a/99,http://a.test", "a.test", false),
            ("", "localhost:6443", true),
            ("", "127.0.0.2", true),
            ("", "[::1]", true),
        ] {
            let variables = [("HTTPS_PROXY", "proxy.test"), ("no_proxy", no_proxy)];
            let proxy = route(&variables, &format!("https://{host}"));
            assert_eq!(proxy.is_none(), is_direct, "{no_proxy} {host}");
        }
    }

    #[test]
    fn upper_case_wins_unless_it_is_empty() {
        let both = |upper| [("HTTPS_PROXY", upper), ("https_proxy", "lower.test:3128")];
        let via = |upper| route(&both(upper), "https://a.test").unwrap();
        assert_eq!(via("https://upper.test"), "https://upper.test/");
        assert_eq!(via(""), "http://lower.test:3128/");
        assert_eq!(route(&both(""), "http://a.test"), None);
        assert_eq!(route(&[("ALL_PROXY", "p.test")], "https://a.test"), None);
    }
}
