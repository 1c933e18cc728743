//! The built program, and what it needs of a system.

use std::{env, fs, path::Path, process::Command, time::UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};

pub(crate) struct Binary {
    pub(crate) content: Vec<u8>,
    /// As both Debian and OCI name it.
    pub(crate) architecture: &'static str,
    /// The loader and the shared libraries, as this machine has them.
    pub(crate) libraries: Vec<String>,
    /// The oldest glibc that runs it, unless it is static.
    pub(crate) glibc: Option<String>,
    /// The time that every packed file gets, in seconds since 1970.
    pub(crate) time: u64,
}

impl Binary {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let content = fs::read(path)?;
        ensure!(content.starts_with(b"\x7fELF"), "is not a Linux program");
        // The ELF header's e_machine.
        let architecture = match content.get(18..20) {
            Some([0x3e, 0]) => "amd64",
            Some([0xb7, 0]) => "arm64",
            _ => bail!("is for neither amd64 nor arm64"),
        };
        let is_native = env::consts::ARCH
            == if architecture == "amd64" {
                "x86_64"
            } else {
                "aarch64"
            };
        ensure!(
            is_native,
            "is for {architecture}: pack it on such a machine, which has its libraries"
        );
        let time = match env::var("SOURCE_DATE_EPOCH") {
            Ok(seconds) => seconds.parse().context("SOURCE_DATE_EPOCH")?,
            Err(_) => path
                .metadata()?
                .modified()?
                .duration_since(UNIX_EPOCH)?
                .as_secs(),
        };
        let listing = list_libraries(path)?;
        Ok(Self {
            content,
            architecture,
            libraries: libraries(&listing)?,
            glibc: newest_glibc(&listing),
            time,
        })
    }
}

/// What `ldd --verbose` says. Of a static program it says only that.
fn list_libraries(path: &Path) -> Result<String> {
    let mut ldd = Command::new("ldd");
    // Cargo points this at the toolchain's libraries.
    ldd.env_remove("LD_LIBRARY_PATH").env("LC_ALL", "C");
    let output = ldd
        .arg("--verbose")
        .arg(std::path::absolute(path)?)
        .output();
    Ok(String::from_utf8(
        output.context("cannot start ldd")?.stdout,
    )?)
}

fn libraries(listing: &str) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for line in listing.lines().take_while(|line| !line.is_empty()) {
        ensure!(!line.contains("not found"), "needs {}", line.trim());
        // "libc.so.6 => /lib/libc.so.6 (0x…)", or just the path for the loader.
        let words = line.split_whitespace();
        paths.extend(words.filter(|word| word.starts_with('/')).map(String::from));
    }
    Ok(paths)
}

fn newest_glibc(listing: &str) -> Option<String> {
    // The program's own needs come first, and then those of each library.
    let (_, versions) = listing.split_once("Version information:")?;
    let own = versions
        .lines()
        .skip(2)
        .take_while(|line| !line.ends_with(':'));
    let named = own.filter_map(|line| line.split_once("(GLIBC_")?.1.split(')').next());
    let numbers =
        |version: &&str| -> Vec<u32> { version.split('.').flat_map(str::parse).collect() };
    named.max_by_key(numbers).map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTING: &str = "\
\tlinux-vdso.so.1 (0x01)
\tlibc.so.6 => /lib/libc.so.6 (0x02)
\t/lib64/ld-linux-x86-64.so.2 (0x03)

\tVersion information:
\t/bin/kubemoor:
\t\tlibc.so.6 (GLIBC_2.34) => /lib/libc.so.6
\t\tlibc.so.6 (GLIBC_2.9) => /lib/libc.so.6
\t/lib/libc.so.6:
\t\tld-linux-x86-64.so.2 (GLIBC_2.35) => /lib64/ld-linux-x86-64.so.2
";

    #[test]
    fn reads_what_the_program_itself_needs() {
        let needed = ["/lib/libc.so.6", "/lib64/ld-linux-x86-64.so.2"];
        assert_eq!(libraries(LISTING).unwrap(), needed);
        assert_eq!(newest_glibc(LISTING).unwrap(), "2.34");
        assert_eq!(newest_glibc("\tstatically linked\n"), None);
        assert!(libraries("\tlibz.so.1 => not found\n").is_err());
    }
}
