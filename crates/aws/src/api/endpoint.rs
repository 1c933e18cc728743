//! Where a service is, and how to sign for it.

use aws_types::{SdkConfig, service_config::ServiceConfigKey};
use kubemoor_input::env;
use kubemoor_model::ConfigError;
use url::Url;

use crate::{
    overrides::{Override, of_service},
    region::{HostKind, Region},
};

/// One API.
#[derive(Clone, Copy)]
pub(crate) struct Service {
    /// Its name in a `ServiceOverride` and in the SDK's settings.
    pub(crate) id: &'static str,
    /// The first label of its hosts, which is also its signing name.
    pub(crate) prefix: &'static str,
    pub(crate) version: &'static str,
}

impl Service {
    pub(crate) const EC2: Self = Self {
        id: "EC2",
        prefix: "ec2",
        version: "2016-11-15",
    };
    pub(crate) const ELB: Self = Self {
        id: "Elastic Load Balancing",
        prefix: "elasticloadbalancing",
        version: "2012-06-01",
    };
    pub(crate) const ELB_V2: Self = Self {
        id: "Elastic Load Balancing v2",
        prefix: "elasticloadbalancing",
        version: "2015-12-01",
    };
    pub(crate) const STS: Self = Self {
        id: "STS",
        prefix: "sts",
        version: "2011-06-15",
    };
}

/// A service at one address.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) url: Url,
    pub(super) version: &'static str,
    pub(super) signing_region: String,
    pub(crate) signing_name: String,
}

impl Endpoint {
    /// The config's override, else the URL in the SDK's variables or files, else the public host.
    pub(crate) fn choose(
        service: Service,
        region: &Region,
        overrides: &[Override],
        sdk: &SdkConfig,
    ) -> Result<Self, ConfigError> {
        let usual = |url| Self {
            url,
            version: service.version,
            signing_region: region.to_string(),
            signing_name: service.prefix.to_owned(),
        };
        let mut own = of_service(overrides, service.id).into_iter();
        if let Some(chosen) = own.clone().find(|o| o.region == region.as_str()) {
            return Ok(Self {
                signing_region: chosen.signing_region.clone(),
                signing_name: chosen
                    .signing_name
                    .as_deref()
                    .unwrap_or(service.prefix)
                    .to_owned(),
                ..usual(chosen.url.clone())
            });
        }
        if let Some(Override { region: other, .. }) = own.next() {
            tracing::warn!(
                "the ServiceOverride of {} is ignored: it is for {other}, not {region}",
                service.id
            );
        }
        let kind = HostKind {
            fips: sdk.use_fips().unwrap_or_default(),
            dual_stack: sdk.use_dual_stack().unwrap_or_default(),
        };
        let url =
            url_in_settings(service, sdk).unwrap_or_else(|| region.url_of(service.prefix, kind));
        parse_endpoint(&url).map(usual).map_err(|cause| {
            let place = format!(
                "AWS_ENDPOINT_URL_{}, AWS_ENDPOINT_URL or the profile's endpoint_url",
                service.id.to_uppercase().replace(' ', "_")
            );
            ConfigError::new(place, cause)
        })
    }
}

fn url_in_settings(service: Service, sdk: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id(service.id)
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url");
    let own = sdk
        .service_config()
        .zip(key.build().ok())
        .and_then(|(settings, key)| settings.load_config(key));
    let suffix = service.id.to_uppercase().replace(' ', "_");
    own.or_else(|| sdk.endpoint_url().map(str::to_owned))
        .or_else(|| env::lent(&format!("AWS_ENDPOINT_URL_{suffix}")))
        .or_else(|| env::lent("AWS_ENDPOINT_URL"))
        .filter(|url| !url.is_empty())
}

/// The error never quotes `text`, which may hold a password.
pub(crate) fn parse_endpoint(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("must be a URL that starts with https:// or http://")?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("must not hold a user name or password");
    }
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn the_old_name_of_load_balancing_sets_the_address_and_signing_of_both_kinds() {
        let text = "[ServiceOverride \"1\"]\nService=elasticloadbalancing\nRegion=eu-west-1\n\
                    URL=https://elb.example\nSigningRegion=home\nSigningName=balancing";
        let overrides = Config::parse("cloud.conf", text.as_bytes())
            .unwrap()
            .overrides;
        let (region, sdk) = (
            Region::named("eu-west-1").unwrap(),
            SdkConfig::builder().build(),
        );
        for service in [Service::ELB, Service::ELB_V2] {
            let chosen = Endpoint::choose(service, &region, &overrides, &sdk).unwrap();
            assert_eq!(
                [
                    chosen.url.as_str(),
                    &chosen.signing_region,
                    &chosen.signing_name
                ],
                ["https://elb.example/", "home", "balancing"]
            );
        }
    }
}
