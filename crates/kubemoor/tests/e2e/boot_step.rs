//! `kubemoor kubelet`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use kubemoor_lab::{Program, Scratch};
use kubemoor_sim::{MetadataServer, Vector};

use crate::kubemoor;

const AWS_ID: &str = "aws:///eu-central-1c/i-0e7ced0f897120a31";
const HOSTNAME: &str = "/latest/meta-data/local-hostname";

/// A machine's disk.
struct Disk(Scratch);

impl Disk {
    fn step(&self, flags: impl IntoIterator<Item = String>) -> Program {
        let at = |name| self.0.path().join(name);
        let program = kubemoor().arg("kubelet").args(flags);
        program
            .arg("--env-file")
            .arg(at("node.env"))
            .arg("--config-dir")
            .arg(at("kubelet/conf.d"))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap_or_default()
    }

    /// Runs the step, which must succeed, and returns the environment file.
    async fn boot(&self, step: &Program) -> Result<String> {
        assert_eq!(step.output().await?.code, Some(0));
        Ok(self.read("node.env"))
    }
}

async fn on(vector: &str) -> Result<(MetadataServer, Disk)> {
    let service = MetadataServer::start(&Vector::named(vector)?).await?;
    Ok((service, Disk(Scratch::new()?)))
}

fn lines(id: &str, name: &str) -> String {
    format!("KUBELET_PROVIDERID={id}\nKUBELET_NODE_NAME={name}\n")
}

/// A kubelet's client certificate and key.
fn certificate(node: &str) -> Result<String> {
    let mut subject = rcgen::CertificateParams::default();
    let user = format!("system:node:{node}");
    subject
        .distinguished_name
        .push(rcgen::DnType::CommonName, user);
    let key = rcgen::KeyPair::generate()?;
    Ok(subject.self_signed(&key)?.pem() + &key.serialize_pem())
}

#[tokio::test]
async fn every_vector_gets_the_agents_provider_id_and_its_name() -> Result<()> {
    for vector in Vector::all()? {
        let (service, disk) = (MetadataServer::start(&vector).await?, Disk(Scratch::new()?));
        let id = vector.expect["providerID"].as_str().unwrap();
        assert_eq!(
            disk.boot(&disk.step(service.flags())).await?,
            lines(id, &vector.node)
        );
        let drop_in = disk.read("kubelet/conf.d/50-kubemoor.conf");
        assert!(
            drop_in.ends_with(&format!("providerID: \"{id}\"\n")),
            "{drop_in}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_name_outlives_dhcp_changes_but_not_cloning() -> Result<()> {
    let (service, disk) = on("aws/custom-dhcp-domain").await?;
    let step = disk.step(service.flags());
    let by_openshift = lines(&AWS_ID.replace("///", "//"), "old.example");
    let path = disk
        .0
        .write("node.env", format!("THEIRS=1\n{by_openshift}"))?;
    let adopted = format!("THEIRS=1\n{}", lines(AWS_ID, "old.example"));
    assert_eq!(disk.boot(&step).await?, adopted);

    let inode = fs::metadata(&path)?.ino();
    service.set(HOSTNAME, "ip-10-0-2-34.new.example");
    assert_eq!(disk.boot(&step).await?, adopted);
    assert_eq!(fs::metadata(&path)?.ino(), inode);

    let with_ip = disk.boot(&step.clone().arg("--node-ip")).await?;
    assert_eq!(with_ip, format!("{adopted}KUBEMOOR_NODE_IP=10.0.2.34\n"));

    service.set("/latest/meta-data/instance-id", "i-0c10e");
    let cloned = lines("aws:///eu-central-1c/i-0c10e", "ip-10-0-2-34.new.example");
    assert_eq!(disk.boot(&step).await?, format!("THEIRS=1\n{cloned}"));

    let on_metal = disk.step(["--cloud-provider=none".to_owned()]);
    assert_eq!(
        disk.boot(&on_metal).await?,
        format!("THEIRS=1\n{}", lines("", ""))
    );
    Ok(())
}

#[tokio::test]
async fn a_first_run_keeps_the_registered_name_or_stops_with_both() -> Result<()> {
    let (service, disk) = on("aws/custom-dhcp-domain").await?;
    let registered = "ip-10-0-2-34.eu-central-1.compute.internal";
    let pem = certificate(registered)?;
    let step = disk
        .step(service.flags())
        .arg("--kubelet-cert")
        .arg(disk.0.write("client.pem", pem)?);

    let stopped = step.output().await?;
    assert_eq!(
        (stopped.code, disk.read("node.env")),
        (Some(1), String::new())
    );
    assert!(stopped.stderr.contains(registered) && stopped.stderr.contains("corp.example.com"));
    let by_rule = step.clone().arg("--node-name-from=private-dns");
    assert_eq!(disk.boot(&by_rule).await?, lines(AWS_ID, registered));

    disk.0.write("node.env", "")?;
    let older = format!("[Service]\nEnvironment=\"KUBELET_NODE_NAME={registered}\"\n");
    disk.0.write("20-aws-node-name.conf", older)?;
    let by_drop_in = step.arg("--unit-drop-in-dir").arg(disk.0.path());
    assert_eq!(disk.boot(&by_drop_in).await?, lines(AWS_ID, registered));
    Ok(())
}

#[tokio::test]
async fn it_outlasts_an_outage_and_at_its_deadline_touches_nothing() -> Result<()> {
    let (service, disk) = on("azure/vmss-zonal").await?;
    let step = disk.step(service.flags());
    service.server().begin_outage().await?;
    let waiting = step.spawn()?;
    waiting.wait_for_log("retrying").await?;
    assert_eq!(disk.read("node.env"), "");
    service.server().end_outage()?;
    assert_eq!(waiting.wait().await?.code, Some(0));
    let good = disk.read("node.env");
    assert!(good.ends_with("=pool1-vmss00000a\n"), "{good}");

    let vm = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/a";
    service.set(
        "/metadata/instance/compute/resourceId",
        format!("{vm}\nEXTRA=1"),
    );
    let hasty = step.arg("--metadata-timeout=500ms");
    assert_eq!(hasty.output().await?.code, Some(1));
    service.set("/metadata/instance/compute/resourceId", vm);
    service.set(
        "/metadata/instance/compute/osProfile/computerName",
        "a\nEXTRA=1",
    );
    assert_eq!(hasty.output().await?.code, Some(1));
    assert_eq!(disk.read("node.env"), good);
    Ok(())
}

#[tokio::test]
async fn a_config_drive_spares_the_service() -> Result<()> {
    let (service, disk) = on("openstack/plain").await?;
    let uuid = "11111111-2222-4333-8444-555555555555";
    fs::create_dir_all(disk.0.path().join("openstack/latest"))?;
    let document = format!(r#"{{"uuid": "{uuid}", "name": "from-drive"}}"#);
    disk.0.write("openstack/latest/meta_data.json", document)?;
    let step = disk
        .step(service.flags())
        .args(["--openstack-region=north", "--config-drive"]);
    let written = disk.boot(&step.arg(disk.0.path())).await?;
    assert_eq!(
        written,
        lines(&format!("openstack://north/{uuid}"), "from-drive")
    );
    assert_eq!(service.server().log().calls().len(), 0);
    Ok(())
}

#[tokio::test]
async fn a_new_name_fits_the_kubelets_label_and_a_stored_one_stays() -> Result<()> {
    let (service, disk) = on("aws/custom-dhcp-domain").await?;
    let long = format!("ip-10-0-2-34.{}.example", "d".repeat(47));
    service.set(HOSTNAME, &*long);
    let step = disk.step(service.flags());
    for flag in [
        "--node-name-from=hostname".into(),
        format!("--node-name={long}"),
    ] {
        let refused = step.clone().arg(flag).output().await?;
        assert_eq!((refused.code, &*disk.read("node.env")), (Some(1), ""));
        assert!(
            refused.stderr.contains("more than 63"),
            "{}",
            refused.stderr
        );
    }
    let private = "ip-10-0-2-34.eu-central-1.compute.internal";
    assert_eq!(disk.boot(&step).await?, lines(AWS_ID, private));

    disk.0.write("node.env", lines(AWS_ID, &long))?;
    assert!(step.output().await?.stderr.contains("more than 63"));
    assert_eq!(disk.boot(&step).await?, lines(AWS_ID, &long));
    Ok(())
}

#[tokio::test]
async fn files_in_other_encodings_lose_nothing() -> Result<()> {
    let (service, disk) = on("aws/custom-dhcp-domain").await?;
    let step = disk.step(service.flags());
    let clean = format!("{}# caf\u{e9}\n", lines(AWS_ID, "old"));
    let marked = format!("\u{feff}{clean}");
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [marked.as_bytes(), &utf16] {
        disk.0.write("node.env", saved)?;
        assert_eq!(disk.boot(&step).await?, clean);
    }

    let latin1 = |id| [lines(id, "old").as_bytes(), b"# caf\xe9\n"].concat();
    let path = disk.0.write("node.env", latin1(""))?;
    let said = step.output().await?.stderr;
    assert!(
        said.contains("node.env is not valid UTF-8 text (line 3)"),
        "{said}"
    );
    assert_eq!(fs::read(path)?, latin1(AWS_ID));

    let step = step.arg("--unit-drop-in-dir").arg(disk.0.path());
    disk.0.write("node.env", "")?;
    disk.0.write("20-aws-node-name.conf", b"# caf\xe9\n")?;
    let said = step.output().await?.stderr;
    assert!(
        said.contains("20-aws-node-name.conf: the file is not valid"),
        "{said}"
    );
    let older = "\u{feff}[Service]\r\nEnvironment=KUBELET_NODE_NAME=old\r\n".encode_utf16();
    let older: Vec<u8> = older.flat_map(u16::to_be_bytes).collect();
    disk.0.write("20-aws-node-name.conf", older)?;
    assert_eq!(disk.boot(&step).await?, lines(AWS_ID, "old"));
    Ok(())
}

#[tokio::test]
async fn a_name_that_the_certificate_contradicts_stops_every_run() -> Result<()> {
    for vector in ["aws/plain", "azure/vmss-zonal", "gce/plain"] {
        let (service, disk) = on(vector).await?;
        let step = disk.step(service.flags()).arg("--kubelet-cert");
        let step = step.arg(disk.0.path().join("client.pem"));
        let step = step
            .arg("--kubelet-flags-file")
            .arg(disk.0.path().join("flags.env"));
        let first = disk.boot(&step).await?;

        disk.0.write("client.pem", certificate("by-kubeadm")?)?;
        disk.0
            .write("flags.env", "#ARGS=--hostname-override=by-kubeadm\n")?;
        for run in [step.clone(), step.clone().arg("--node-name=third")] {
            let stopped = run.output().await?;
            assert_eq!((stopped.code, &disk.read("node.env")), (Some(1), &first));
            for fix in ["--node-name=by-kubeadm", "kubeadm reset"] {
                assert!(stopped.stderr.contains(fix), "{}", stopped.stderr);
            }
        }
        let settled = disk
            .boot(&step.clone().arg("--node-name=by-kubeadm"))
            .await?;
        assert!(settled.ends_with("=by-kubeadm\n"), "{settled}");

        // A kubelet that kubeadm has given that name works, and must start after a reboot too.
        disk.0.write("node.env", &first)?;
        disk.0.write(
            "flags.env",
            "ARGS=\"--hostname-override=by-kubeadm --v=2\"\n",
        )?;
        assert_eq!(disk.boot(&step).await?, settled);

        disk.0
            .write("node.env", lines("gce://p/z/other", "by-kubeadm"))?;
        let cloned = step.output().await?;
        assert_eq!(cloned.code, Some(1));
        assert!(
            cloned.stderr.contains("another machine"),
            "{}",
            cloned.stderr
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_rule_that_yields_the_certificates_name_replaces_the_stored_one() -> Result<()> {
    let (service, disk) = on("aws/custom-dhcp-domain").await?;
    let step = disk.step(service.flags());
    disk.boot(&step).await?;
    let pem = disk.0.write("client.pem", certificate("ip-10-0-2-34")?)?;
    let step = step
        .arg("--node-name-from=short-hostname")
        .arg("--kubelet-cert");
    assert_eq!(
        disk.boot(&step.arg(pem)).await?,
        lines(AWS_ID, "ip-10-0-2-34")
    );
    Ok(())
}
