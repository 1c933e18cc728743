//! Who a controller is to the API server. Its credentials are only looked at, and never used.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use kubemoor_controllers::inspect::Identity;
use kubemoor_input::yaml;
use kubemoor_model::decode_text;
use serde_json::Value;
use x509_parser::pem::parse_x509_pem;

use super::Incumbent;

impl Incumbent {
    pub(crate) fn service_account(&self) -> &str {
        let named = self.workload.pod.service_account_name.as_deref();
        named.filter(|it| !it.is_empty()).unwrap_or("default")
    }

    /// The error says why it can't be told.
    pub(crate) async fn identity(&self) -> Result<Identity, String> {
        let named = self.flags.get("kubeconfig").map(str::to_owned);
        let Some(path) = named.or_else(|| self.environment.get("KUBECONFIG")) else {
            let namespace = &self.workload.name.namespace;
            return Ok(Identity::of_account(namespace, self.service_account()));
        };
        let (_, bytes) = self.workload.read_file(&self.home, &path).await?;
        let text = decode_text(&bytes).unwrap_or_default();
        let kubeconfig = yaml::document::<Value>(&text).unwrap_or_default();
        let context = named_in(&kubeconfig["contexts"], &kubeconfig["current-context"]);
        let user = &named_in(&kubeconfig["users"], &context["context"]["user"])["user"];
        let beside = async |key: &str| {
            let file = std::path::Path::new(&path).with_file_name(user[key].as_str()?);
            let read = self.workload.read_file(&self.home, file.to_str()?).await;
            read.ok().map(|(_, bytes)| bytes)
        };
        let certificate = match user["client-certificate-data"].as_str() {
            Some(data) => STANDARD.decode(data).ok(),
            None => beside("client-certificate").await,
        };
        let token = match user["token"].as_str() {
            Some(token) => Some(token.into()),
            None => beside("tokenFile").await,
        };
        let identity = certificate.and_then(|it| of_certificate(&it));
        (identity.or_else(|| of_token(&token?))).ok_or_else(|| {
            format!("{path} has neither a client certificate nor a ServiceAccount's token")
        })
    }
}

fn named_in<'a>(list: &'a Value, name: &Value) -> &'a Value {
    let mut entries = list.as_array().into_iter().flatten();
    entries
        .find(|it| it["name"] == *name)
        .unwrap_or(&Value::Null)
}

fn of_certificate(pem: &[u8]) -> Option<Identity> {
    let (_, pem) = parse_x509_pem(pem).ok()?;
    let certificate = pem.parse_x509().ok()?;
    let subject = certificate.subject();
    let user = subject.iter_common_name().next()?.as_str().ok()?.to_owned();
    let groups = subject
        .iter_organization()
        .filter_map(|it| it.as_str().ok());
    let groups = groups.map(str::to_owned).collect();
    Some(Identity { user, groups })
}

fn of_token(token: &[u8]) -> Option<Identity> {
    let claims = token.split(|byte| *byte == b'.').nth(1)?;
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
    let account = claims["sub"]
        .as_str()?
        .strip_prefix("system:serviceaccount:")?;
    let (namespace, name) = account.split_once(':')?;
    Some(Identity::of_account(namespace, name))
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair};

    use super::*;

    #[test]
    fn a_certificate_names_a_user_and_its_groups() {
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, "controller");
        params
            .distinguished_name
            .push(DnType::OrganizationName, "clouds");
        let pem = params
            .self_signed(&KeyPair::generate().unwrap())
            .unwrap()
            .pem();
        let Identity { user, groups } = of_certificate(pem.as_bytes()).unwrap();
        assert_eq!(
            (user.as_str(), groups),
            ("controller", vec!["clouds".into()])
        );
        assert_eq!(of_token(b"an.opaque.token"), None);
    }
}
