//! Which ROCm a HIP library belongs to. HIP's own number is not ROCm's: ROCm 6.3.3 has HIP 6.3.42134.

use std::path::Path;
use std::{fmt, fs};

/// The last release of HIP that is known to share its major and minor numbers with its ROCm.
const LAST_IN_STEP: [i32; 2] = [7, 2];

pub struct Version {
    hip: [i32; 3],
    /// As `7.2.4`, if the installation says.
    rocm: Option<String>,
}

impl Version {
    /// `number` is what `hipRuntimeGetVersion` gives, and `library` the file that it came from.
    pub fn new(number: i32, library: Option<&Path>) -> Version {
        let hip = [number / 10_000_000, number / 100_000 % 100, number % 100_000];
        Version { hip, rocm: library.and_then(installed_version) }
    }

    /// The name of its tuning tables' folder: `rocm-X.Y`, or `hip-X.Y` if ROCm's version cannot be determined.
    pub fn toolchain(&self) -> String {
        let [major, minor, _] = self.hip;
        match &self.rocm {
            Some(rocm) => format!("rocm-{}", rocm.split('.').take(2).collect::<Vec<_>>().join(".")),
            None if [major, minor] <= LAST_IN_STEP => format!("rocm-{major}.{minor}"),
            None => format!("hip-{major}.{minor}"),
        }
    }
}

/// AMD's packages put `7.2.4-93` in `PREFIX/.info/version`, for a library in `PREFIX/lib`.
fn installed_version(library: &Path) -> Option<String> {
    let text = fs::read_to_string(library.parent()?.parent()?.join(".info/version")).ok()?;
    let digits = text.trim().split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    let numbers: Vec<_> = digits.split('.').take_while(|number| !number.is_empty()).collect();
    (numbers.len() >= 2).then(|| numbers.join("."))
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.hip;
        write!(f, "HIP {major}.{minor}.{patch}")?;
        self.rocm.iter().try_for_each(|rocm| write!(f, " (ROCm {rocm})"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(number: i32, file: Option<&str>) -> [String; 2] {
        let prefix = tempfile::tempdir().unwrap();
        if let Some(text) = file {
            fs::create_dir(prefix.path().join(".info")).unwrap();
            fs::write(prefix.path().join(".info/version"), text).unwrap();
        }
        let version = Version::new(number, Some(&prefix.path().join("lib/libamdhip64.so.7")));
        [version.toolchain(), version.to_string()]
    }

    #[test]
    fn tables_are_named_for_rocm_where_its_version_is_known() {
        assert_eq!(names(60342134, None), ["rocm-6.3", "HIP 6.3.42134"]);
        assert_eq!(names(70253211, Some("7.2.4-93\r\n")), ["rocm-7.2", "HIP 7.2.53211 (ROCm 7.2.4)"]);
        assert_eq!(names(71526333, Some("10.0.0\n")), ["rocm-10.0", "HIP 7.15.26333 (ROCm 10.0.0)"]);
        assert_eq!(names(71526333, None), ["hip-7.15", "HIP 7.15.26333"]);
        assert_eq!(names(70253211, Some("../x"))[0], "rocm-7.2");
    }
}
