//! The config's `[ServiceOverride]` sections.

use kubemoor_model::{
    ConfigError,
    gcfg::{File, Known},
    nearest,
};
use url::Url;

use crate::api::parse_endpoint;

pub(crate) const SECTION: Known = Known {
    section: "ServiceOverride",
    has_subsections: true,
    keys: &[
        "Service",
        "Region",
        "URL",
        "SigningRegion",
        "SigningName",
        // Every release signs with version 4, whatever this says.
        "SigningMethod",
    ],
};

pub(crate) const METADATA: &str = "ec2imds";

/// Each service that we call: its ID, which upstream takes since it moved to version 2 of AWS's
/// SDK, and the name that it took before. One old name covers both kinds of load balancer.
const SERVICES: [(&str, &str); 5] = [
    ("EC2", "ec2"),
    ("STS", "sts"),
    ("Elastic Load Balancing", "elasticloadbalancing"),
    ("Elastic Load Balancing v2", "elasticloadbalancing"),
    (METADATA, "ec2metadata"),
];

/// Upstream takes these too, but they can have no effect here.
const UNCALLED: [&str; 3] = ["KMS", "Auto Scaling", "autoscaling"];

/// Another address for a service.
pub(crate) struct Override {
    /// As written.
    service: String,
    pub(crate) region: String,
    pub(crate) url: Url,
    pub(crate) signing_region: String,
    pub(crate) signing_name: Option<String>,
}

/// How closely a written name fits a service. The best comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Id,
    OldName,
    /// The ID in another letter case, or without its spaces.
    Loose,
}

fn fit(written: &str, (id, old_name): (&str, &str)) -> Option<Fit> {
    let is = |name: &str| name.eq_ignore_ascii_case(written);
    if written == id {
        Some(Fit::Id)
    } else if is(old_name) {
        Some(Fit::OldName)
    } else {
        (is(id) || is(&id.replace(' ', ""))).then_some(Fit::Loose)
    }
}

/// The overrides for the service with this ID, in any region, the best fit first.
pub(crate) fn of_service<'a>(overrides: &'a [Override], id: &str) -> Vec<&'a Override> {
    let names = SERVICES.into_iter().find(|(known, _)| *known == id);
    let fit_of = |entry: &Override| fit(&entry.service, names?);
    let mut fitting: Vec<_> = overrides.iter().filter(|o| fit_of(o).is_some()).collect();
    fitting.sort_by_key(|entry| fit_of(entry));
    fitting
}

/// Reads the overrides of the services that we call.
pub(crate) fn read(file: &File, warnings: &mut Vec<String>) -> Result<Vec<Override>, ConfigError> {
    let mut overrides = Vec::<Override>::new();
    for (_, section) in file.subsections(SECTION.section) {
        let optional = |key| {
            let text = section.text(key)?.map(str::trim);
            Ok::<_, ConfigError>(text.filter(|text| !text.is_empty()))
        };
        let required = |key| {
            optional(key)?.ok_or_else(|| section.error(key, "is required in a ServiceOverride"))
        };
        let service = required("Service")?;
        if !SERVICES.iter().any(|names| fit(service, *names).is_some()) {
            if !UNCALLED
                .iter()
                .any(|name| name.eq_ignore_ascii_case(service))
            {
                warnings.push(section.error("Service", unknown(service)).to_string());
            }
            continue;
        }
        let new = Override {
            service: service.to_owned(),
            region: required("Region")?.to_lowercase(),
            url: parse_endpoint(required("URL")?).map_err(|cause| section.error("URL", cause))?,
            signing_region: required("SigningRegion")?.to_owned(),
            signing_name: optional("SigningName")?.map(str::to_owned),
        };
        let is_twin = |old: &&Override| (&old.service, &old.region) == (&new.service, &new.region);
        if overrides
            .iter()
            .find(is_twin)
            .is_some_and(|twin| twin.url != new.url)
        {
            return Err(section.error("Service", "already has another URL for this region"));
        }
        overrides.push(new);
    }
    Ok(overrides)
}

fn unknown(service: &str) -> String {
    let meant = match service.to_lowercase().as_str() {
        "elb" | "elbv2" => Some("elasticloadbalancing"),
        _ => nearest(service, SERVICES.into_iter().flat_map(<[_; 2]>::from)),
    };
    let hint = meant.map(|name| format!("; did you mean {name}?"));
    let hint = hint.unwrap_or_default();
    format!("is none that kubemoor calls, so the override is ignored{hint}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The position in `written` of the section that each of [`SERVICES`] uses, or a dash.
    fn chosen(written: &[&str]) -> (String, Vec<String>) {
        let sections = written.iter().enumerate().map(|(index, service)| {
            format!(
                "[ServiceOverride \"{index}\"]\nService={service}\nRegion=r\nSigningRegion=r\n\
                 URL=http://host/{index}\nSigningMethod=v4\n"
            )
        });
        let file = File::parse("cloud.conf", String::from_iter(sections).as_bytes()).unwrap();
        let mut warnings = file.warnings(&[SECTION]);
        let overrides = read(&file, &mut warnings).unwrap();
        let used = SERVICES.map(|(id, _)| match of_service(&overrides, id).first() {
            Some(best) => best.url.path().replace('/', ""),
            None => "-".to_owned(),
        });
        (used.concat(), warnings)
    }

    #[test]
    fn every_release_of_upstream_has_its_spelling_honoured() {
        for (written, expected) in [
            (
                &["ec2", "sts", "elasticloadbalancing", "ec2metadata"][..],
                "01223",
            ),
            (
                &[
                    "EC2",
                    "STS",
                    "Elastic Load Balancing",
                    "Elastic Load Balancing v2",
                    "ec2imds",
                ],
                "01234",
            ),
            (&["Elastic Load Balancing"], "--0--"),
            (&["elasticloadbalancingv2"], "---0-"),
            (
                &["elasticloadbalancing", "Elastic Load Balancing v2"],
                "--01-",
            ),
            (&["ec2", "EC2"], "1----"),
            (&["kms", "KMS", "autoscaling", "Auto Scaling"], "-----"),
        ] {
            assert_eq!(
                chosen(written),
                (expected.to_owned(), Vec::new()),
                "{written:?}"
            );
        }
    }

    #[test]
    fn an_unknown_service_is_a_warning() {
        let (used, warnings) = chosen(&["EC-2", "elbv2"]);
        assert_eq!(used, "-----");
        assert!(warnings[0].to_lowercase().ends_with("did you mean ec2?"));
        assert!(warnings[1].ends_with("did you mean elasticloadbalancing?"));
    }
}
