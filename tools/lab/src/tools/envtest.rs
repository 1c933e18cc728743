//! The archives of etcd, kube-apiserver and kubectl that the Kubernetes project publishes for tests.

use std::env::consts::{ARCH, OS};
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{self, SHA512};
use flate2::read::GzDecoder;
use indicatif::{ProgressBar, ProgressStyle};

pub(super) const STALL: Duration = Duration::from_secs(60);
const SIZE_LIMIT: u64 = 500 << 20;
const PROGRAMS: [&str; 3] = ["etcd", "kube-apiserver", "kubectl"];
const RELEASE: &str = "envtest-v1.34.1";

pub(super) struct Archive {
    url: String,
    sha512: String,
}

impl Archive {
    /// The sums are those of `envtest-releases.yaml` in kubernetes-sigs/controller-tools.
    pub(super) fn for_this_machine() -> Result<Self> {
        let (platform, sha512) = match (OS, ARCH) {
            ("linux", "x86_64") => (
                "linux-amd64",
                "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
            ),
            ("linux", "aarch64") => (
                "linux-arm64",
                "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
            ),
            ("macos", "x86_64") => (
                "darwin-amd64",
                "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
            ),
            ("macos", "aarch64") => (
                "darwin-arm64",
                "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
            ),
            _ => bail!("no envtest archive is pinned for {OS} on {ARCH}"),
        };
        let releases = "https://github.com/kubernetes-sigs/controller-tools/releases/download";
        Ok(Self {
            url: format!("{releases}/{RELEASE}/{RELEASE}-{platform}.tar.gz"),
            sha512: sha512.to_owned(),
        })
    }

    /// Puts the programs into `prefix/bin`. Nothing is unpacked unless the sum is right.
    pub(super) async fn install(&self, client: &reqwest::Client, prefix: &Path) -> Result<()> {
        eprintln!("Downloading {}", self.url);
        let file = self.download(client).await;
        let file = file.with_context(|| format!("cannot download {}", self.url))?;
        unpack(file, &prefix.join("bin")).with_context(|| format!("cannot unpack {}", self.url))
    }

    async fn download(&self, client: &reqwest::Client) -> Result<File> {
        let mut response = client.get(&self.url).send().await?.error_for_status()?;
        let style = ProgressStyle::with_template("{bar:40} {bytes} of {total_bytes}, {eta} left")?;
        let progress = ProgressBar::new(response.content_length().unwrap_or(0)).with_style(style);
        let mut file = tempfile::tempfile()?;
        let mut sum = digest::Context::new(&SHA512);
        while let Some(chunk) = response.chunk().await? {
            progress.inc(chunk.len() as u64);
            ensure!(
                progress.position() <= SIZE_LIMIT,
                "it is over {SIZE_LIMIT} bytes"
            );
            sum.update(&chunk);
            file.write_all(&chunk)?;
        }
        progress.finish_and_clear();
        let sum = hex::encode(sum.finish());
        ensure!(
            sum == self.sha512,
            "its SHA-512 is {sum}, not the pinned {}",
            self.sha512
        );
        file.rewind()?;
        Ok(file)
    }
}

fn unpack(archive: File, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for entry in tar::Archive::new(GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?;
        if let Some(name) = PROGRAMS.iter().find(|name| path.ends_with(name)) {
            entry.unpack(folder.join(name))?;
        }
    }
    for name in PROGRAMS {
        ensure!(folder.join(name).is_file(), "it has no {name}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use flate2::{Compression, write::GzEncoder};
    use kubemoor_sim::{
        CallKind, Effect, Fault, Listen, Operation, Request, Response, Server, Service,
    };

    use super::*;
    use crate::tools::Cache;
    use crate::{Program, Scratch};

    struct Release(Vec<u8>);

    impl Service for Release {
        fn operation(&self, _: &Request) -> Operation {
            Operation::new(CallKind::Read, "Download")
        }

        async fn handle(&self, _: Request) -> Response {
            Response::new(200, "application/gzip", self.0.clone())
        }
    }

    async fn publish() -> (Server, Archive) {
        let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for name in PROGRAMS {
            let script = format!("echo {name}\n");
            let mut header = tar::Header::new_gnu();
            header.set_size(script.len() as u64);
            header.set_mode(0o755);
            let path = format!("controller-tools/envtest/{name}");
            tar.append_data(&mut header, path, script.as_bytes())
                .unwrap();
        }
        let bytes = tar.into_inner().unwrap().finish().unwrap();
        let sha512 = hex::encode(digest::digest(&SHA512, &bytes));
        let server = Server::start(Listen::HTTP, Arc::new(Release(bytes)))
            .await
            .unwrap();
        let url = format!("{}/envtest.tar.gz", server.url());
        (server, Archive { url, sha512 })
    }

    async fn install(cache: &Cache, archive: &Archive) -> Result<std::path::PathBuf> {
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()?;
        cache
            .get_or_install("envtest", async |prefix| {
                archive.install(&client, prefix).await
            })
            .await
    }

    #[tokio::test]
    async fn parallel_installs_share_one_download() {
        let (server, archive) = publish().await;
        let scratch = Scratch::new().unwrap();
        let cache = Cache(scratch.path().join("cache"));
        let (first, second) = tokio::join!(install(&cache, &archive), install(&cache, &archive));
        let prefix = first.unwrap();
        assert_eq!(prefix, second.unwrap());
        assert_eq!(server.log().count(CallKind::Read), 1);
        let run = Program::new("/bin/sh").args(["-c", r#"test -x "$0" && . "$0""#]);
        let output = run.arg(prefix.join("bin/etcd")).output().await.unwrap();
        assert_eq!(output.stdout, "etcd\n");
    }

    #[tokio::test]
    async fn a_bad_download_installs_nothing_and_can_be_retried() {
        let (server, archive) = publish().await;
        let scratch = Scratch::new().unwrap();
        let cache = Cache(scratch.path().to_owned());
        let faults = [
            (
                Fault::respond(Response::text(200, "<html>Sign in</html>")),
                "SHA-512",
            ),
            (Fault::status(404), "404"),
            (Fault::new(Effect::CutBody), "body"),
        ];
        for (fault, cause) in faults {
            server.inject(fault.times(1));
            let error = format!("{:#}", install(&cache, &archive).await.unwrap_err());
            assert!(
                error.contains(&archive.url) && error.contains(cause),
                "{error}"
            );
            assert!(!scratch.path().join("envtest").exists());
        }
        install(&cache, &archive).await.unwrap();
    }
}
