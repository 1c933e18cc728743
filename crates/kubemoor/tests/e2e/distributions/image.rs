//! The built images, unpacked, and containers of them that need neither root nor a runtime.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{Program, Scratch};
use kubemoor_package::{DEFAULT_IMAGE, Release};
use serde_json::{Value, from_value};
use tokio::sync::OnceCell;

/// An image's files and settings.
pub(super) struct Image {
    folder: Scratch,
    entry_point: Vec<String>,
    env: Vec<String>,
}

/// A private copy of an image's files, to which a test adds what a pod would mount.
pub(super) struct Container {
    image: &'static Image,
    folder: Scratch,
}

async fn run(program: Program) -> Result<()> {
    let output = program.quiet().output().await?;
    ensure!(output.code == Some(0), "{}", output.stderr);
    Ok(())
}

impl Image {
    /// The plain image and the one with a shell. Packing them takes seconds, so it is done once.
    async fn both() -> Result<&'static [Self; 2]> {
        static IMAGES: OnceCell<[Image; 2]> = OnceCell::const_new();
        let build = || async {
            let binary = Path::new(env!("CARGO_BIN_EXE_kubemoor"));
            let (plain, shell) = Release::for_tests(binary, DEFAULT_IMAGE)?.images()?;
            let shell = shell.context("no image with a shell")?;
            Ok([Self::unpack(&plain).await?, Self::unpack(&shell).await?])
        };
        IMAGES.get_or_try_init(build).await
    }

    async fn unpack(archive: &[u8]) -> Result<Self> {
        let (folder, layout) = (Scratch::new()?, Scratch::new()?);
        let untar = |file: PathBuf, into: &Path| {
            run(Program::new("tar")
                .args(["--no-same-owner", "-xf"])
                .arg(file)
                .arg("-C")
                .arg(into))
        };
        untar(layout.write("image.tar", archive)?, layout.path()).await?;
        let read = |name: &str| -> Result<Value> {
            Ok(serde_json::from_slice(&fs::read(
                layout.path().join(name),
            )?)?)
        };
        let manifest = read("manifest.json")?[0].take();
        for layer in from_value::<Vec<String>>(manifest["Layers"].clone())? {
            untar(layout.path().join(layer), folder.path()).await?;
        }
        let mut config = read(manifest["Config"].as_str().context("no config")?)?;
        Ok(Self {
            folder,
            entry_point: from_value(config["config"]["Entrypoint"].take())?,
            env: from_value(config["config"]["Env"].take())?,
        })
    }
}

impl Container {
    pub(super) async fn new(with_shell: bool) -> Result<Self> {
        let image = &Image::both().await?[usize::from(with_shell)];
        let folder = Scratch::new()?;
        let copy = Program::new("cp").args(["--archive", "--link", "--no-target-directory"]);
        run(copy.args([image.folder.path(), folder.path()])).await?;
        Ok(Self { image, folder })
    }

    pub(super) fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let file = self.outside(path);
        fs::create_dir_all(file.parent().context("no folder")?)?;
        // A file of the image is a hard link, which other containers share.
        if file.is_symlink() || file.exists() {
            fs::remove_file(&file)?;
        }
        Ok(fs::write(file, content)?)
    }

    pub(super) fn read(&self, path: &str) -> Result<String> {
        fs::read_to_string(self.outside(path)).with_context(|| path.to_owned())
    }

    /// Runs `command`, or else the image's entry point, with these files as the root folder.
    pub(super) fn program(&self, command: Option<&str>, args: &[impl AsRef<str>]) -> Program {
        let command = command.map(|command| vec![command.to_owned()]);
        let env = self
            .image
            .env
            .iter()
            .filter_map(|pair| pair.split_once('='));
        Program::new("unshare")
            .args(["--map-root-user", "--root"])
            .arg(self.folder.path())
            .args(command.as_ref().unwrap_or(&self.image.entry_point))
            .args(args.iter().map(AsRef::as_ref))
            .envs(env)
    }

    fn outside(&self, path: &str) -> PathBuf {
        self.folder.path().join(path.trim_start_matches('/'))
    }
}
