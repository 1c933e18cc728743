//! A built program, and what it needs of a system.

use std::{env, fs, path::Path, process::Command, time::UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use crate::{Architecture, output_of};

/// A Linux program.
pub struct Binary {
    pub(crate) content: Vec<u8>,
    /// The processor that it is for.
    pub architecture: Architecture,
    /// Whether it runs with no loader and no shared library.
    pub is_static: bool,
    /// The loader and the shared libraries, as this machine has them. They are `None` if the
    /// program is for another processor and needs some.
    pub(crate) libraries: Option<Vec<String>>,
    /// The oldest glibc that runs it, unless it is static.
    pub(crate) glibc: Option<String>,
    /// The time that every packed file gets, in seconds since 1970.
    pub(crate) time: u64,
}

impl Binary {
    /// Reads the program at `path`, which may be for another processor than this machine's.
    pub fn read(path: &Path) -> Result<Self> {
        Self::inspect(path).with_context(|| path.display().to_string())
    }

    fn inspect(path: &Path) -> Result<Self> {
        let content = fs::read(path)?;
        ensure!(content.starts_with(b"\x7fELF"), "is not a Linux program");
        let architecture = Architecture::of_elf(&content);
        let architecture = architecture.context("is for neither amd64 nor arm64")?;
        let time = match env::var("SOURCE_DATE_EPOCH") {
            Ok(seconds) => seconds.parse().context("SOURCE_DATE_EPOCH")?,
            Err(_) => (path.metadata()?.modified()?.duration_since(UNIX_EPOCH)?).as_secs(),
        };
        let path = std::path::absolute(path)?;
        let headers = ["--wide", "--program-headers", "--version-info"];
        let headers = output_of(Command::new("readelf").args(headers).arg(&path))?;
        let is_static = !headers.split_whitespace().any(|word| word == "INTERP");
        let libraries = if is_static {
            Some(Vec::new())
        } else if Architecture::native() == Some(architecture) {
            let mut ldd = Command::new("ldd");
            // Cargo points this variable at the toolchain's libraries.
            let listing = output_of(ldd.env_remove("LD_LIBRARY_PATH").arg(&path))?;
            Some(libraries(&listing)?)
        } else {
            None
        };
        Ok(Self {
            content,
            architecture,
            is_static,
            libraries,
            glibc: newest_glibc(&headers),
            time,
        })
    }
}

/// The paths in ldd's listing: "libc.so.6 => /lib/libc.so.6 (0x…)", or just a path for the loader.
fn libraries(listing: &str) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for line in listing.lines() {
        ensure!(!line.contains("not found"), "needs {}", line.trim());
        let words = line.split_whitespace();
        paths.extend(words.filter(|word| word.starts_with('/')).map(String::from));
    }
    Ok(paths)
}

/// The newest of the symbol versions that readelf lists as needed.
fn newest_glibc(headers: &str) -> Option<String> {
    let needed = headers.split("Name: GLIBC_").skip(1);
    let versions = needed.filter_map(|rest| rest.split_whitespace().next());
    let numbers =
        |version: &&str| -> Vec<u32> { version.split('.').flat_map(str::parse).collect() };
    versions.max_by_key(numbers).map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_libraries_and_the_loader() {
        let listing = "\
\tlinux-vdso.so.1 (0x01)
\tlibc.so.6 => /lib/libc.so.6 (0x02)
\t/lib64/ld-linux-x86-64.so.2 (0x03)
";
        let needed = ["/lib/libc.so.6", "/lib64/ld-linux-x86-64.so.2"];
        assert_eq!(libraries(listing).unwrap(), needed);
        assert!(libraries("\tlibz.so.1 => not found\n").is_err());
    }

    #[test]
    fn versions_of_glibc_compare_as_numbers() {
        let headers = "\
  0x0010:   Name: GLIBC_2.9  Flags: none  Version: 3
  0x0020:   Name: GLIBC_2.34  Flags: none  Version: 2
  0x0030:   Name: GLIBC_PRIVATE  Flags: none  Version: 4
";
        assert_eq!(newest_glibc(headers).unwrap(), "2.34");
        assert_eq!(newest_glibc("No version information found."), None);
    }
}
