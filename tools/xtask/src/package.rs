//! `cargo xtask package`: everything that a release is made of.

use std::path::PathBuf;

use anyhow::Result;
use kubemoor_package::DEFAULT_IMAGE;

use crate::cargo;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Pack this program, in place of a new release build
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// The image's name and tag; the image with a shell gets -shell after the tag
    #[arg(long, value_name = "NAME", default_value = DEFAULT_IMAGE)]
    image: String,
    /// The folder to write to
    #[arg(long, value_name = "DIR", default_value = "dist")]
    out: PathBuf,
}

pub(crate) fn run(options: Options) -> Result<()> {
    let binary = options.binary.map_or_else(cargo::release_binary, Ok)?;
    let packages = kubemoor_package::build(&binary, &options.image, &options.out)?;
    for path in [
        packages.image,
        packages.shell_image,
        packages.tarball,
        packages.deb,
        packages.chart,
        packages.checksums,
    ] {
        println!("{}", path.display());
    }
    Ok(())
}
