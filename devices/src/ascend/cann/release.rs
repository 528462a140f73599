//! CANN's releases.

use std::fmt;

/// A major and a minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

impl Release {
    /// The oldest that the back end is checked against.
    pub const OLDEST: Self = Self(8, 5);
    /// The newest that is out, which has every operator that the back end can use.
    pub const NEWEST: Self = Self(9, 1);

    /// The release of a version such as `9.0.0-beta.2` or `8.3.RC1`.
    pub fn of(version: &str) -> Option<Self> {
        let mut numbers = version.split(['.', '-']).map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_gives_its_release() {
        let releases = ["8.3.RC1", "9.0.0-beta.2", "9.10", "9", "unknown"].map(Release::of);
        assert_eq!(releases, [Some(Release(8, 3)), Some(Release(9, 0)), Some(Release(9, 10)), None, None]);
        assert!(releases[2] > Some(Release::NEWEST));
    }
}
