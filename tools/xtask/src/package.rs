//! `cargo xtask package`: everything that a release is made of.

use std::{
    env,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use kubemoor_package::{Architecture, Binary, DEFAULT_IMAGE, Release, components, tagged};

use crate::cargo;

/// Where Debian's and Ubuntu's package `bash-static` puts its program.
const STATIC_BASH: &str = "/bin/bash-static";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Pack this program, in place of a new release build
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Build for amd64 or arm64, in place of this machine's processor
    #[arg(long, value_name = "ARCH", conflicts_with = "binary")]
    arch: Option<Architecture>,
    /// The static bash for the image with a shell [default: /bin/bash-static]
    #[arg(long, value_name = "PATH")]
    bash: Option<PathBuf>,
    /// The image's name and tag; the image with a shell gets -shell after the tag
    #[arg(long, value_name = "NAME", default_value = DEFAULT_IMAGE)]
    image: String,
    /// The folder to write to
    #[arg(long, value_name = "DIR", default_value = "dist")]
    out: PathBuf,
}

pub(crate) fn run(options: Options) -> Result<()> {
    // A wrong shell is reported before the long build.
    let named_bash = options.bash.as_deref().map(static_bash).transpose()?;
    let (image_binary, binary) = match &options.binary {
        Some(path) => {
            let binary = Rc::new(Binary::read(path)?);
            (binary.clone(), binary)
        }
        // A static glibc can crash on a machine's own name service modules. An image has none, but
        // the packages for machines must use the machine's glibc.
        None => (
            build(&options, &["--", cargo::STATIC])?,
            build(&options, &[])?,
        ),
    };
    if !image_binary.is_static {
        eprintln!("That program is not static, so the images hold this machine's libraries too.");
    }
    let architecture = binary.architecture;
    let has_own_bash =
        Architecture::native() == Some(architecture) && Path::new(STATIC_BASH).exists();
    let bash = match named_bash {
        None if has_own_bash => Some(static_bash(Path::new(STATIC_BASH))?),
        named => named,
    };
    if bash.is_none() {
        eprintln!(
            "The image with a shell, which only OpenShift needs, is left out. For it, install \
             bash-static, or name a static bash for {architecture} with --bash."
        );
    }
    let release = Release {
        binary,
        image_binary,
        bash,
        image_name: options.image,
        components: components(cargo::command, architecture)?,
    };
    let packages = release.pack(&options.out)?;
    let others = [
        packages.tarball,
        packages.deb,
        packages.chart,
        packages.sbom,
        packages.licences,
        packages.checksums,
    ];
    for path in [packages.image]
        .iter()
        .chain(&packages.shell_image)
        .chain(&others)
    {
        println!("{}", path.display());
    }
    Ok(())
}

fn static_bash(path: &Path) -> Result<Binary> {
    let bash = Binary::read(path)?;
    ensure!(bash.is_static, "{}: is not static", path.display());
    Ok(bash)
}

/// Builds the release binary. The compiler's flags in `last` reach only the final link, so the
/// static and the dynamic program share everything else.
fn build(options: &Options, last: &[&str]) -> Result<Rc<Binary>> {
    let mut command = cargo::command();
    command.args(["rustc", "--release", "--package", "kubemoor"]);
    if options.image != DEFAULT_IMAGE {
        let (repository, tag) = tagged(&options.image);
        command.env("KUBEMOOR_IMAGE", format!("{repository}:{tag}"));
    }
    let foreign = options
        .arch
        .filter(|&it| Architecture::native() != Some(it));
    if let Some(architecture) = foreign {
        let target = architecture.target();
        let linker = format!("CARGO_TARGET_{target}_LINKER");
        let linker = linker.replace('-', "_").to_uppercase();
        if env::var_os(&linker).is_none() {
            command.env(linker, architecture.c_compiler());
        }
        command.args(["--target", &target]);
    }
    let path = cargo::build("kubemoor", &mut command, last).with_context(|| match foreign {
        Some(it) => format!(
            "a build for {it} needs Rust's target {} and the C compiler {}",
            it.target(),
            it.c_compiler()
        ),
        None => "cannot build kubemoor".into(),
    })?;
    Ok(Binary::read(&path)?.into())
}
