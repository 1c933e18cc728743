//! The processors that a release is built for, and what each tool calls them.

use std::{env, fmt, str::FromStr};

/// A processor that kubemoor is released for. It prints as both Debian and OCI name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    /// x86-64.
    Amd64,
    /// 64-bit Arm.
    Arm64,
}

impl Architecture {
    /// This machine's processor, if it is one of the two.
    pub fn native() -> Option<Self> {
        let mut all = [Self::Amd64, Self::Arm64].into_iter();
        all.find(|it| it.gnu_name() == env::consts::ARCH)
    }

    /// Rust's name for the target.
    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.gnu_name())
    }

    /// The C compiler that builds for this processor here. A cross compiler has Debian's name.
    pub fn c_compiler(self) -> String {
        match Self::native() == Some(self) {
            true => "cc".into(),
            false => format!("{}-linux-gnu-gcc", self.gnu_name()),
        }
    }

    /// Reads `e_machine` in a program's ELF header.
    pub(crate) fn of_elf(program: &[u8]) -> Option<Self> {
        match program.get(18..20)? {
            [0x3e, 0] => Some(Self::Amd64),
            [0xb7, 0] => Some(Self::Arm64),
            _ => None,
        }
    }

    fn gnu_name(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}

impl FromStr for Architecture {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Amd64, Self::Arm64].into_iter();
        let named = all.find(|it| it.to_string() == name);
        named.ok_or("it must be amd64 or arm64")
    }
}
