//! Oversized, endless and deeply nested input is refused by name, under a cap on memory.

use std::{fs::File, io::Write, path::Path};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};
use kubemoor_lab::{Lab, Port, Program, Rights, Scratch, ServiceFixture};
use kubemoor_sim::{CallKind, Fault, MetadataServer, PROVIDERS, Response, Vector, start_cloud};
use serde_json::{Map, Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinSet,
};

const POD: &str = "apiVersion: v1\nkind: Pod\nspec: {containers: [{name: a, image: a}]}\n";

/// The binary, which aborts if it needs more than this much memory.
fn capped(mebibytes: u32, words: &str) -> Program {
    let script = format!(r#"ulimit -d {} && exec "$@""#, mebibytes << 10);
    let shell = Program::new("/bin/sh").args(["-c", &script, "sh"]);
    let binary = shell.arg(env!("CARGO_BIN_EXE_kubemoor"));
    binary.args(words.split_whitespace()).quiet()
}

async fn refuses(program: Program, wanted: &[&str]) -> Result<()> {
    let output = program.output().await?;
    let said = output.stdout + &output.stderr;
    let is_clear = said.len() < 8000 && wanted.iter().all(|part| said.contains(part));
    ensure!(
        matches!(output.code, Some(1 | 2)) && is_clear,
        "wanted {wanted:?}, but {program:?} ended with {:?}: {said:.2000}",
        output.code
    );
    Ok(())
}

/// A controller whose API server is a closed port.
fn controller(closed: &Port, words: &str) -> Program {
    let master = closed.url("https");
    let words = format!("controller --master={master} --secure-port=0 {words}");
    capped(256, &words)
}

/// Each way to name `file`, and what else the refusal must say.
fn readers(file: &Path, folder: &Scratch, closed: &Port) -> Result<Vec<(Program, &'static str)>> {
    let (path, nowhere) = (file.display(), closed.url("https"));
    let save = |name, text: String| folder.write(name, text);
    let with_config = |cloud: &str, config: &Path| {
        controller(closed, &format!("--cloud={cloud}={}", config.display()))
    };
    let kubeconfig = |name, cluster: &str, user: &str| {
        let text = format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\n\
             clusters: [{{name: k, cluster: {{{cluster}}}}}]\nusers: [{{name: u, user: {{{user}}}}}]"
        );
        let program = controller(closed, "--cloud-provider=aws --kubeconfig");
        Ok::<_, anyhow::Error>(program.arg(save(name, text)?))
    };
    let azure = json!({
        "subscriptionId": "s", "resourceGroup": "g", "resourceManagerEndpoint": nowhere,
        "aadClientCertPath": file,
    });
    let azure = with_config("azure", &save("azure.json", azure.to_string())?);
    let gce = format!("[global]\ntoken-url = nil\napi-endpoint = {nowhere}");
    let gce = with_config("gce", &save("gce.conf", gce)?);
    let federation = json!({"type": "external_account", "credential_source": {"file": file}});
    let federation = save("federation.json", federation.to_string())?;
    let aws = controller(closed, "--cloud-provider=aws");
    let google = "GOOGLE_APPLICATION_CREDENTIALS";
    let mut readers = vec![
        (capped(256, &format!("render --apimodel={path}")), ""),
        (
            capped(
                256,
                &format!("kubelet --cloud-provider=none --env-file={path}"),
            ),
            "",
        ),
        (with_config("azure", file), ""),
        (aws.clone().arg("--kubeconfig").arg(file), "--kubeconfig"),
        (
            kubeconfig("ca", &format!("certificate-authority: {path}"), "")?,
            "certificate-authority",
        ),
        (
            kubeconfig("token", "", &format!("tokenFile: {path}"))?,
            "tokenFile",
        ),
        (azure.clone(), "aadClientCertPath"),
        (
            azure.env("AZURE_FEDERATED_TOKEN_FILE", file),
            "AZURE_FEDERATED_TOKEN_FILE",
        ),
        (gce.clone().env(google, file), ""),
        (gce.env(google, federation), "credential_source.file"),
    ];
    for variable in [
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CA_BUNDLE",
        "SSL_CERT_FILE",
    ] {
        readers.push((aws.clone().env(variable, file), variable));
    }
    Ok(readers)
}

#[tokio::test]
async fn no_file_may_be_huge_or_a_pipe() -> Result<()> {
    let (folder, closed) = (Scratch::new()?, Port::reserve()?);
    let (huge, pipe) = (folder.path().join("huge"), folder.path().join("pipe"));
    File::create(&huge)?.set_len(4 << 30)?;
    Program::new("mkfifo").arg(&pipe).quiet().output().await?;
    for (file, cause) in [(huge, "over the limit of"), (pipe, "not a regular file")] {
        for (program, key) in readers(&file, &folder, &closed)? {
            refuses(program, &[&file.display().to_string(), key, cause]).await?;
        }
    }
    Ok(())
}

/// A few lines that stand for `8^levels` nodes.
fn aliases(levels: usize) -> String {
    let level = |n: usize| format!("x{}: &x{0} [{}]\n", n + 1, format!("*x{n},").repeat(8));
    "x0: &x0 a\n".to_owned() + &(0..levels).map(level).collect::<String>()
}

fn wide_aliases() -> String {
    format!(
        "a: &a {}\nb: [{}]\n",
        "a".repeat(100_000),
        "*a,".repeat(5000)
    )
}

#[tokio::test]
async fn a_small_file_cannot_stand_for_a_huge_one() -> Result<()> {
    let (folder, closed) = (Scratch::new()?, Port::reserve()?);
    let deep = format!("a: {}{}", "[".repeat(100_000), "]".repeat(100_000));
    let indented = (0..500).map(|depth| format!("{}a:\n", " ".repeat(depth)));
    for text in [aliases(12), wide_aliases(), deep, indented.collect()] {
        let file = folder.write("input.yaml", text)?;
        let render = capped(256, "render --cloud-provider=aws --kubeadm").arg(&file);
        refuses(render, &["input.yaml", "limit"]).await?;
        let azure = controller(&closed, "--cloud-provider=azure --cloud-config").arg(&file);
        refuses(azure, &["input.yaml", "limit"]).await?;
        let kubeconfig = controller(&closed, "--cloud-provider=aws --kubeconfig").arg(&file);
        refuses(kubeconfig, &["input.yaml"]).await?;
    }

    // Each pool gets a copy of the cluster's flags.
    let config = |count| {
        let flags: Map<_, _> = (0..count).map(|n| (format!("--f{n}"), "".into())).collect();
        json!({"kubeletConfig": flags})
    };
    let model = |pools, flags| {
        let pools = Value::from(vec![json!({"kubernetesConfig": config(1)}); pools]);
        let profile = json!({"kubernetesConfig": config(flags)});
        json!({"properties": {"orchestratorProfile": profile, "agentPoolProfiles": pools}})
    };
    for (text, key) in [
        (model(8000, 400).to_string(), "agentPoolProfiles"),
        (model(200, 50_000).to_string(), "kubeletConfig"),
        ("[".repeat(1 << 20), "line 1"),
    ] {
        let render = capped(256, "render --apimodel").arg(folder.write("model.json", text)?);
        refuses(render, &["model.json", key, "limit"]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn user_data_cannot_unfold_without_end() -> Result<()> {
    let archive = |count: usize, body: &str| {
        let part = |n| {
            let kind = "Content-Type: application/x-kubernetes-pod";
            format!("--B\n{kind}\n\n{POD}metadata: {{name: p{n}}}\n{body}")
        };
        let parts: String = (0..count).map(part).collect();
        format!("Content-Type: multipart/mixed; boundary=B\n\n{parts}--B--\n").into_bytes()
    };
    let mut zipped = GzEncoder::new(Vec::new(), Compression::best());
    zipped.write_all(&[b' '; 1 << 20])?;
    let service = MetadataServer::start(&Vector::named("aws/plain")?).await?;
    let folder = Scratch::new()?;
    let each_within_limits = format!("a: &a {}\nb: [{}]\n", "a".repeat(1500), "*a,".repeat(700));
    for data in [
        zipped.finish()?.repeat(500),
        format!("{POD}{}", aliases(12)).into_bytes(),
        archive(250, &each_within_limits),
        archive(3000, ""),
    ] {
        service.set_user_data(&data);
        let program = capped(256, "static-pods --once --dir").arg(folder.path());
        refuses(program.args(service.flags()), &["the user data", "limit"]).await?;
    }
    assert_eq!(folder.path().read_dir()?.count(), 0);
    Ok(())
}

/// A server whose every reply goes on until the client hangs up, and its address.
async fn endless() -> Result<(JoinSet<()>, String)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let mut server = JoinSet::new();
    server.spawn(async move {
        let mut talks = JoinSet::<std::io::Result<()>>::new();
        while let Ok((mut stream, _)) = listener.accept().await {
            talks.spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                let _request = stream.read(&mut buffer).await?;
                buffer.fill(b' ');
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                loop {
                    stream.write_all(&buffer).await?;
                }
            });
        }
    });
    Ok((server, url))
}

#[tokio::test]
async fn no_reply_is_read_without_end() -> Result<()> {
    let (_server, url) = endless().await?;
    for cloud in ["aws", "azure", "gce", "openstack"] {
        let words = format!("identify --cloud-provider={cloud} --metadata-endpoint={url}");
        refuses(capped(256, &words), &[&url, "over the limit"]).await?;
    }
    let folder = Scratch::new()?;
    let config = format!("[global]\nproject-id=shop\nlocal-zone=us-east1-b\napi-endpoint={url}");
    let words = format!(
        "controller --master={url} --secure-port=0 --leader-elect=false --controllers=cloud-node \
         --cloud=gce={}",
        folder.write("gce.conf", config)?.display()
    );
    let controller = capped(768, &words).spawn()?;
    let refusal = "the API server sent a reply over the limit of 256 MiB";
    controller.wait_for_log(refusal).await.map(drop)
}

#[tokio::test]
async fn a_clouds_reply_may_not_be_huge_deep_or_circular() -> Result<()> {
    let lab = Lab::start().await?;
    lab.create_service(ServiceFixture::new("web")).await?;
    for provider in PROVIDERS {
        let cloud = start_cloud(provider).await?;
        let user = lab.user(provider, Rights::controller(provider)).await?;
        let setup = cloud.controller_setup(lab.folder())?;
        let plan = capped(256, "plan --cluster-cidr=10.244.0.0/16").arg(user.flag());
        let plan = plan.args(setup.flags()).envs(setup.env);
        let routes = |content: &str| {
            format!("<DescribeRouteTablesResponse>{content}</DescribeRouteTablesResponse>")
        };
        let (deep, circle) = match provider {
            "aws" => (
                routes(&"<a>".repeat(100_000)),
                routes("<nextToken>a</nextToken>"),
            ),
            _ => (
                r#"{"items":["#.repeat(100_000),
                json!({"value": [], "nextLink": "?api-version=2025-05-01", "nextPageToken": "a"})
                    .to_string(),
            ),
        };
        for (body, said) in [
            (" ".repeat(65 << 20), "the reply is over the limit"),
            (deep, "reply"),
            (circle, "its pages repeat"),
        ] {
            let mut fault = Fault::respond(Response::text(200, body)).on_kind(CallKind::Read);
            match provider {
                // Its route table is no listing, but its public IPs are.
                "azure" => fault = fault.on_path("/publicIPAddresses"),
                "aws" => fault = fault.on_operation("DescribeRouteTables"),
                _ => fault = fault.on_path("/routes"),
            }
            cloud.server().inject(fault);
            refuses(plan.clone(), &[said]).await?;
            cloud.server().clear_faults();
        }
    }
    Ok(())
}
