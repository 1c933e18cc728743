use std::{fs, time::Duration};

use aws_lc_rs::{
    encoding::AsDer,
    rsa::{KeyPair, KeySize},
    signature::KeyPair as _,
};
use kubemoor_model::ErrorClass;
use kubemoor_sim::{AzureCloud, CallKind, Cloud, Fault, MetadataServer, Response, Vector};
use p12_keystore::{Certificate, KeyStore, KeyStoreEntry, PrivateKey, PrivateKeyChain};
use serde_json::json;

use super::{NO_METADATA, as_utf_16, changed, connect_with, start, try_connect};

#[tokio::test]
async fn signs_in_when_first_needed_and_again_after_a_401() {
    let (cloud, account) = start().await;
    let log = cloud.server().log();
    assert!(log.calls().is_empty());

    let probes = futures::future::join_all((0..5).map(|_| account.machines.probe())).await;
    assert!(probes.iter().all(Result::is_ok), "{probes:?}");
    assert_eq!(
        (log.count_of("GetEndpoints"), log.count_of("GetToken")),
        (1, 1)
    );

    cloud.revoke_tokens();
    let probes = futures::future::join_all((0..5).map(|_| account.machines.probe())).await;
    assert!(probes.iter().all(Result::is_ok), "{probes:?}");
    assert_eq!(
        (log.count_of("GetEndpoints"), log.count_of("GetToken")),
        (1, 2)
    );
}

#[tokio::test]
async fn recovers_from_failed_discovery_and_never_shows_the_secret() {
    let (cloud, account) = start().await;
    cloud
        .server()
        .inject(Fault::status(404).on_operation("GetEndpoints").times(1));
    let echo = json!({"error": "invalid_client", "error_description": format!("bad {}", AzureCloud::CLIENT_SECRET)});
    cloud.server().inject(
        Fault::respond(Response::json(401, &echo))
            .on_operation("GetToken")
            .times(1),
    );
    let mut errors = Vec::new();
    while let Err(error) = account.machines.probe().await {
        assert!(errors.len() < 1000, "{error}");
        errors.push(error);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    errors.dedup();
    let [discovery, token] = &errors[..] else {
        panic!("{errors:?}")
    };
    assert_eq!(discovery.class, ErrorClass::Transient);
    assert_eq!(
        token.message,
        "cannot sign in to Azure: token_get answered 401 invalid_client bad [hidden]"
    );
}

#[tokio::test]
async fn workload_identity_renews_with_the_rotated_file_before_the_token_expires() {
    let cloud = AzureCloud::start().await.unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let rotate = |token: &str| {
        fs::write(&file, as_utf_16(&format!("{token}\r\n"))).unwrap();
        cloud.trust_federated_token(token);
    };
    rotate("first");
    let config = changed(
        cloud.config(),
        json!({"aadClientId": "overridden", "aadClientSecret": "unused"}),
    );
    let env = [
        ("AZURE_FEDERATED_TOKEN_FILE", file.path().to_str().unwrap()),
        ("AZURE_CLIENT_ID", AzureCloud::CLIENT_ID),
        ("AZURE_TENANT_ID", AzureCloud::TENANT),
    ];
    let account = try_connect(&cloud, &config, &env, NO_METADATA).unwrap();
    cloud.set_token_life(Duration::from_secs(2));
    account.machines.probe().await.unwrap();

    rotate("second");
    cloud.set_token_life(Duration::from_secs(3600));
    cloud.server().log().reset();
    tokio::time::sleep(Duration::from_millis(1100)).await;
    account.machines.probe().await.unwrap();
    let calls = cloud.server().log().calls();
    assert_eq!(
        calls[0].request.path,
        format!("/{}/oauth2/v2.0/token", AzureCloud::TENANT)
    );
    assert_eq!(
        calls[0].request.form_field("client_assertion").unwrap(),
        "second"
    );
    assert!(calls.iter().all(|call| call.status == Some(200)));
}

#[tokio::test]
async fn a_certificate_signs_in_from_pem_and_from_pkcs12() {
    let cloud = AzureCloud::start().await.unwrap();
    let key = KeyPair::generate(KeySize::Rsa2048).unwrap();
    cloud.trust_public_key(key.public_key().as_ref());
    let key = key.as_der().unwrap();
    let signer = rcgen::KeyPair::try_from(key.as_ref()).unwrap();
    let certificate = rcgen::CertificateParams::default()
        .self_signed(&signer)
        .unwrap();

    let mut store = KeyStore::new();
    let certificates = [Certificate::from_der(certificate.der()).unwrap()];
    let chain = PrivateKeyChain::new(
        vec![1],
        PrivateKey::from_der(key.as_ref()).unwrap(),
        certificates,
    );
    store.add_entry("app", KeyStoreEntry::PrivateKeyChain(chain));
    let pkcs12 = store
        .writer("pw")
        .encryption_iterations(1)
        .mac_iterations(1)
        .write()
        .unwrap();
    let issuer = cloud.server().ca_pem().unwrap();
    let pem = format!("{issuer}{}{}", certificate.pem(), signer.serialize_pem());

    let file = tempfile::NamedTempFile::new().unwrap();
    let settings = |password| json!({"aadClientSecret": "", "aadClientCertPath": file.path(), "aadClientCertPassword": password});
    for content in [as_utf_16(&pem), pem.into_bytes(), pkcs12] {
        fs::write(&file, content).unwrap();
        connect_with(&cloud, settings("pw"))
            .machines
            .probe()
            .await
            .unwrap();
    }
    let wrong = try_connect(
        &cloud,
        &changed(cloud.config(), settings("no")),
        &[],
        NO_METADATA,
    );
    assert!(
        wrong
            .err()
            .unwrap()
            .to_string()
            .contains("aadClientCertPassword is wrong")
    );
}

#[tokio::test]
async fn a_managed_identity_is_named_by_client_id_or_by_resource_id() {
    let cloud = AzureCloud::start().await.unwrap();
    let metadata = MetadataServer::start(&Vector::named("azure/dual-stack").unwrap())
        .await
        .unwrap();
    metadata.grant_identity(&cloud.issue_token());
    metadata.server().inject(Fault::status(410).times(1));
    for (identity, parameter) in [
        ("1234", "client_id"),
        ("/Subscriptions/s/identities/i", "msi_res_id"),
    ] {
        let config = changed(
            cloud.config(),
            json!({"useManagedIdentityExtension": true, "userAssignedIdentityID": identity}),
        );
        let account = try_connect(&cloud, &config, &[], metadata.server().url()).unwrap();
        account.machines.probe().await.unwrap();
        let request = metadata.server().log().calls().pop().unwrap().request;
        assert_eq!(request.param(parameter).unwrap(), identity);
        assert_eq!(
            request.param("resource").unwrap(),
            "https://management.core.windows.net/"
        );
    }
    assert_eq!(cloud.server().log().count_of("GetToken"), 0);
}

#[tokio::test]
async fn azure_stack_takes_its_endpoints_from_a_file_and_uses_older_versions() {
    let cloud = AzureCloud::start().await.unwrap();
    let url = cloud.server().url();
    let file = tempfile::NamedTempFile::new().unwrap();
    let environment = json!({
        "resourceManagerEndpoint": url,
        "activeDirectoryEndpoint": format!("{url}/adfs"),
        "tokenAudience": "https://management.core.windows.net/",
    });
    fs::write(&file, environment.to_string()).unwrap();
    let stack = json!({"cloud": "AzureStackCloud", "resourceManagerEndpoint": "", "identitySystem": "adfs", "tenantId": "other"});
    let env = [("AZURE_ENVIRONMENT_FILEPATH", file.path().to_str().unwrap())];
    let account = try_connect(&cloud, &changed(cloud.config(), stack), &env, NO_METADATA).unwrap();
    account.machines.probe().await.unwrap();
    let log = cloud.server().log();
    assert_eq!(log.count_of("GetEndpoints"), 0);
    assert_eq!(
        log.count_where(
            |call| call.kind == CallKind::Read && call.request.query == "api-version=2017-12-01"
        ),
        1
    );
}
