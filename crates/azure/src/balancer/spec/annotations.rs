//! Where upstream reads Azure's annotations otherwise than the other clouds': it trims values, and
//! takes any switch but `true` for off.

use std::{collections::BTreeMap, ops::RangeInclusive};

use kubemoor_model::{
    IpFamily,
    services::{Annotations, Refusal},
};

use crate::arm::is_name;

pub(super) trait AzureAnnotations<'a>: Copy {
    fn trimmed(self, key: &str) -> Option<&'a str>;
    fn is_on(self, key: &str) -> bool;
    /// Text that goes into the path of a URL.
    fn name(self, key: &str) -> Result<Option<&'a str>, Refusal>;
    fn within(self, key: &str, range: RangeInclusive<u16>) -> Result<Option<u16>, Refusal>;
    /// Like upstream, this skips an item that is not `NAME=VALUE`.
    fn pairs(self, key: &str, tidy: fn(&str) -> &str) -> Option<BTreeMap<String, String>>;
    /// Which of an annotation's twins counts. A Service with only IPv6 may use either.
    fn key_for(self, family: IpFamily, twins: [&'static str; 2]) -> &'static str;
}

impl<'a> AzureAnnotations<'a> for Annotations<'a> {
    fn trimmed(self, key: &str) -> Option<&'a str> {
        self.get(key).map(str::trim).filter(|text| !text.is_empty())
    }

    fn is_on(self, key: &str) -> bool {
        (self.trimmed(key)).is_some_and(|text| text.eq_ignore_ascii_case("true"))
    }

    fn name(self, key: &str) -> Result<Option<&'a str>, Refusal> {
        match self.trimmed(key) {
            Some(text) if !is_name(text) => {
                Err(self.invalid(key, "must be a plain name, not an ID"))
            }
            name => Ok(name),
        }
    }

    fn within(self, key: &str, range: RangeInclusive<u16>) -> Result<Option<u16>, Refusal> {
        match self.trimmed(key).and_then(|text| text.parse().ok()) {
            Some(number) if range.contains(&number) => Ok(Some(number)),
            _ => self.number(key, range),
        }
    }

    fn pairs(self, key: &str, tidy: fn(&str) -> &str) -> Option<BTreeMap<String, String>> {
        let pair = |item: &str| match item.split('=').collect::<Vec<_>>()[..] {
            [key, value] if !key.trim().is_empty() => Some((key.trim().into(), tidy(value).into())),
            _ => None,
        };
        Some(self.get(key)?.split(',').filter_map(pair).collect())
    }

    fn key_for(self, family: IpFamily, [ipv4, ipv6]: [&'static str; 2]) -> &'static str {
        match family {
            IpFamily::V6 if self.service.families.len() > 1 || self.trimmed(ipv6).is_some() => ipv6,
            _ => ipv4,
        }
    }
}
