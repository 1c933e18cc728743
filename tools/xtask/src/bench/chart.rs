//! Our time and memory as ratios to upstream's, in one SVG.

use super::report::Section;
use super::row::{TUNED, UPSTREAM, Unit};

/// Mid-tones and no background, so that it reads on light and dark pages.
const INK: &str = "#777f89";
/// Each cloud's name, colour and mark. The shapes tell them apart without the colours.
const CLOUDS: [(&str, &str, &str, &str); 3] = [
    (
        "azure",
        "Azure",
        "#2f81f7",
        "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    ),
    ("aws", "AWS", "#d9730d", "m-3.5-3.5h7v7h-7z"),
    ("gce", "GCE", "#2a9d6a", "m0-4.5l4.5 8h-9z"),
];
const WIDTH: f64 = 760.0;
const LEFT: f64 = 410.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 36.0;
const LINE: f64 = 24.0;

/// One measure, with the ratio of each cloud, by its place in [`CLOUDS`].
struct Line {
    label: String,
    ratios: Vec<(usize, f64)>,
}

fn lines(sections: &[Section]) -> Vec<Line> {
    let mut lines: Vec<Line> = Vec::new();
    for section in sections {
        let Some((topic, cloud)) = &section.charted else {
            continue;
        };
        let cloud = CLOUDS.iter().position(|(name, ..)| name == cloud);
        // A measure in lower case is a part of the one above it.
        let is_whole = |measure: &str| !measure.starts_with(char::is_lowercase);
        for row in &section.rows {
            let setting = match row.other {
                Some((UPSTREAM, _)) => "default",
                Some((TUNED, _)) => "tuned",
                _ => continue,
            };
            let ratio = row.ratio().filter(|ratio| *ratio > 0.0);
            if let Some(point) = cloud.zip(ratio)
                && row.unit != Unit::Count
                && is_whole(row.measure)
            {
                let label = format!("{topic} · {} · {setting}", row.measure);
                match lines.iter_mut().find(|line| line.label == label) {
                    Some(line) => line.ratios.push(point),
                    None => lines.push(Line {
                        label,
                        ratios: vec![point],
                    }),
                }
            }
        }
    }
    lines.sort_by(|a, b| a.label.cmp(&b.label));
    lines
}

pub(super) fn draw(sections: &[Section]) -> String {
    let lines = lines(sections);
    let powers = || {
        lines
            .iter()
            .flat_map(|line| &line.ratios)
            .map(|(_, ratio)| ratio.log10())
    };
    let least = powers().fold(-1.0, f64::min).floor();
    let most = powers().fold(0.0, f64::max) + 0.15;
    let x = |power: f64| LEFT + (power - least) / (most - least) * (RIGHT - LEFT);
    let bottom = TOP + LINE * lines.len() as f64;
    let height = bottom + 44.0;
    let text = |x: f64, y: f64, anchor: &str, text: &str| {
        format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{text}</text>"#)
    };
    let rule = |path: String, opacity: f64| {
        format!(r#"<path d="{path}" stroke="{INK}" stroke-opacity="{opacity}"/>"#)
    };
    let mark = |x: f64, y: f64, cloud: usize| {
        let (.., colour, shape) = CLOUDS[cloud];
        format!(r#"<path d="M{x:.1} {y:.1}{shape}" fill="{colour}"/>"#)
    };
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="{INK}">"#
        ),
        "<title>kubemoor's time and memory as ratios to upstream's</title>".to_owned(),
        text(
            LEFT - 16.0,
            20.0,
            "end",
            "Benchmark · measure · upstream's settings",
        ),
        text(
            (LEFT + RIGHT) / 2.0,
            bottom + 36.0,
            "middle",
            "kubemoor ÷ upstream; further left is better",
        ),
    ];
    for (cloud, (_, name, ..)) in CLOUDS.iter().enumerate() {
        let x = LEFT + 70.0 * cloud as f64 + 8.0;
        parts.extend([mark(x, 15.5, cloud), text(x + 9.0, 20.0, "start", name)]);
    }
    for power in least as i32..=most as i32 {
        let (x, factor) = (x(power.into()), 10_f64.powi(power.abs()));
        let (label, opacity) = match power {
            0 => ("equal".to_owned(), 1.0),
            ..0 => (format!("1/{factor}"), 0.35),
            _ => (format!("{factor}×"), 0.35),
        };
        parts.push(rule(format!("M{x:.1} {TOP}V{bottom}"), opacity));
        parts.push(text(x, bottom + 16.0, "middle", &label));
    }
    for (index, line) in lines.iter().enumerate() {
        let y = TOP + LINE * (index as f64 + 0.5);
        parts.push(text(LEFT - 16.0, y + 4.5, "end", &line.label));
        parts.push(rule(format!("M{LEFT} {y}H{RIGHT}"), 0.2));
        for &(cloud, ratio) in &line.ratios {
            // Each cloud a little lower, so that equal ratios don't hide each other.
            let y = y + 4.0 * (cloud as f64 - 1.0);
            parts.push(mark(x(ratio.log10()), y, cloud));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::row::{Row, Target};

    #[test]
    fn a_line_gathers_the_clouds_ratios_to_one_setting_of_upstream() {
        let section = |cloud, who, ours| {
            let row = Row {
                measure: "Time",
                unit: Unit::Seconds,
                ours,
                other: Some((who, 10.0)),
                target: Target::None,
            };
            Section::new(String::new(), vec![row]).charted("Routes", cloud)
        };
        let lines = lines(&[
            section("azure", TUNED, 1.0),
            section("gce", TUNED, 20.0),
            section("aws", TUNED, f64::INFINITY),
            section("aws", "floor", 1.0),
        ]);
        let [line] = &lines[..] else {
            panic!("{} lines", lines.len());
        };
        assert_eq!(line.label, "Routes · Time · tuned");
        assert_eq!(line.ratios, [(0, 0.1), (2, 2.0)]);
    }
}
