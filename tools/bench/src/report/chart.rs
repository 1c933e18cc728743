//! Our time, memory and calls as ratios to upstream's, in one SVG.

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
const LEFT: f64 = 300.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 36.0;
const LINE: f64 = 24.0;

/// One measure, with the ratio of each cloud, by its place in [`CLOUDS`].
pub(super) struct Line {
    label: &'static str,
    ratios: Vec<(usize, f64)>,
}

impl Line {
    /// `None` if no cloud has a ratio that a logarithmic scale can show.
    pub(super) fn new(label: &'static str, ratio: impl Fn(&str) -> Option<f64>) -> Option<Self> {
        let point = |(place, (cloud, ..)): (usize, (&str, _, _, _))| {
            Some((place, ratio(cloud).filter(|it| it.is_normal())?))
        };
        let ratios = Vec::from_iter(CLOUDS.into_iter().enumerate().filter_map(point));
        (!ratios.is_empty()).then_some(Self { label, ratios })
    }
}

pub(super) fn draw(lines: &[Line]) -> String {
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
        "<title>kubemoor's time, memory and calls as ratios to upstream's</title>".to_owned(),
        text(LEFT - 16.0, 20.0, "end", "Work and measure"),
        text(
            (LEFT + RIGHT) / 2.0,
            bottom + 36.0,
            "middle",
            "kubemoor ÷ upstream tuned; further left is better",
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
        parts.push(text(LEFT - 16.0, y + 4.5, "end", line.label));
        parts.push(rule(format!("M{LEFT} {y}H{RIGHT}"), 0.2));
        for &(cloud, ratio) in &line.ratios {
            // Each cloud a little lower, so that equal ratios don't hide each other.
            let y = y + 4.0 * (cloud as f64 - 1.0);
            parts.push(mark(x(ratio.log10()), y, cloud));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
