//! Settings that are a number, or a percentage of a total.

use crate::IntOrString;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IntOrPercent {
    Count(u32),
    Percent(u32),
}

impl IntOrPercent {
    /// The error completes a sentence that starts with the field's path.
    pub fn parse(value: &IntOrString) -> Result<Self, &'static str> {
        let parsed = match value {
            IntOrString::Int(count) => u32::try_from(*count).ok().map(Self::Count),
            IntOrString::String(text) => {
                text.strip_suffix('%').and_then(|n| n.parse().ok()).map(Self::Percent)
            }
        };
        parsed.ok_or("must be a number such as 1, or a percentage such as \"25%\", and not negative")
    }

    pub fn is_zero(self) -> bool {
        matches!(self, Self::Count(0) | Self::Percent(0))
    }

    /// The count, or the percentage of `total` rounded up.
    pub fn rounded_up(self, total: usize) -> usize {
        self.hundredths(total).div_ceil(100)
    }

    /// The count, or the percentage of `total` rounded down.
    pub fn rounded_down(self, total: usize) -> usize {
        self.hundredths(total) / 100
    }

    fn hundredths(self, total: usize) -> usize {
        match self {
            Self::Count(count) => (count as usize).saturating_mul(100),
            Self::Percent(percent) => (percent as usize).saturating_mul(total),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_counts_and_percentages_are_read() {
        let text = |text: &str| IntOrPercent::parse(&IntOrString::String(text.to_owned()));
        let percent = text("35%").unwrap();
        assert_eq!((percent.rounded_down(3), percent.rounded_up(3), percent.rounded_up(20)), (1, 2, 7));
        assert_eq!(IntOrPercent::parse(&IntOrString::Int(2)).unwrap().rounded_down(100), 2);
        assert!(IntOrPercent::parse(&IntOrString::Int(-1)).is_err());
        for bad in ["1", "-5%", "1.5%", "%", "5 %", ""] {
            assert!(text(bad).is_err(), "{bad}");
        }
    }
}
