//! The figures as a table, as JSON and as a chart.

use crate::rows::{self, Row};
use ferroce_tests::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use serde_json::{Value, json};
use std::fmt::Write;
use std::path::Path;

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// The median distance from the median, in percent of it.
fn spread(samples: &[f64]) -> f64 {
    let middle = median(samples);
    let distances: Vec<_> = samples
        .iter()
        .map(|sample| (sample - middle).abs())
        .collect();
    100.0 * median(&distances) / middle
}

/// A row with one figure from each round.
pub struct Measured {
    pub row: Row,
    pub baseline: Vec<f64>,
    pub subject: Vec<f64>,
}

impl Measured {
    /// How many times better the subject is: the median of the rounds' ratios.
    fn ratio(&self) -> f64 {
        let rounds = self.subject.iter().zip(&self.baseline);
        let ratio = median(&Vec::from_iter(
            rounds.map(|(subject, baseline)| subject / baseline),
        ));
        if self.row.unit.more_is_better {
            ratio
        } else {
            ratio.recip()
        }
    }

    fn verdict(&self) -> String {
        let Some(target) = self.row.target else {
            return String::new();
        };
        let noise = 1.0 + (spread(&self.baseline) + spread(&self.subject)) / 100.0;
        let shown = (target * 100.0).round() / 100.0;
        match self.ratio() {
            ratio if ratio >= target => format!("{shown}x met"),
            ratio if ratio * noise >= target => format!("{shown}x within spread"),
            _ => format!("{shown}x MISSED"),
        }
    }
}

/// The rows of one device, kernel and library.
pub struct Section {
    pub place: String,
    pub rows: Vec<Measured>,
}

/// Three digits, or all of those before the point.
fn rounded(figure: f64) -> String {
    let decimals = (2.0 - figure.log10().floor()).max(0.0) as usize;
    format!("{figure:.decimals$}")
}

/// Markdown that is also legible as it stands.
pub fn table(sections: &[Section]) -> Result<String> {
    let mut text = String::new();
    for Section { place, rows } in sections {
        let width = rows
            .iter()
            .map(|measured| measured.row.name.len())
            .max()
            .unwrap_or(0);
        let line = |[name, unit, baseline, subject, ratio, target]: [&str; 6]| {
            format!(
                "| {name:width$} | {unit:5} | {baseline:>13} | {subject:>13} | {ratio:>6} | {target:19} |\n"
            )
        };
        let figure = |rounds| format!("{} ±{:2.0}%", rounded(median(rounds)), spread(rounds));
        writeln!(text, "{place}\n")?;
        text += &line(["Row", "Unit", "Baseline", "Subject", "Ratio", "Target"]);
        text += &line(["---", "---", "--:", "--:", "--:", "---"]);
        for measured @ Measured {
            row,
            baseline,
            subject,
        } in rows
        {
            let ratio = rounded(measured.ratio()) + "x";
            let (baseline, subject) = (figure(baseline), figure(subject));
            text += &line([
                &row.name,
                row.unit.name,
                &baseline,
                &subject,
                &ratio,
                &measured.verdict(),
            ]);
        }
        text.push('\n');
    }
    Ok(text)
}

pub fn json(sections: &[Section]) -> Value {
    let side = |command: &str, rounds: &[f64]| json!({ "command": command, "rounds": rounds, "median": median(rounds), "spread_percent": spread(rounds) });
    let row = |measured: &Measured| {
        let Measured {
            row,
            baseline,
            subject,
        } = measured;
        json!({
            "name": row.name,
            "unit": row.unit.name,
            "baseline": side(&row.baseline.command, baseline),
            "subject": side(&row.subject.command, subject),
            "ratio": measured.ratio(),
            "target": row.target,
        })
    };
    let section = |section: &Section| json!({ "place": section.place, "rows": Value::from_iter(section.rows.iter().map(row)) });
    sections.iter().map(section).collect()
}

/// The inverse of [`json()`], without rows that no longer exist.
pub fn from_json(sections: &Value) -> Option<Vec<Section>> {
    let rounds = |side: &Value| -> Option<Vec<f64>> {
        side["rounds"]
            .as_array()?
            .iter()
            .map(Value::as_f64)
            .collect()
    };
    let section = |section: &Value| {
        let saved = section["rows"].as_array()?;
        let restore = |row: Row| {
            let saved = saved.iter().find(|saved| saved["name"] == row.name)?;
            Some(Measured {
                row,
                baseline: rounds(&saved["baseline"])?,
                subject: rounds(&saved["subject"])?,
            })
        };
        let rows = rows::all().into_iter().filter_map(restore).collect();
        Some(Section {
            place: section["place"].as_str()?.into(),
            rows,
        })
    };
    sections.as_array()?.iter().map(section).collect()
}

/// Newer rows replace older ones of the same name and place.
pub fn merge(mut sections: Vec<Section>, newer: Vec<Section>) -> Vec<Section> {
    let order = rows::all();
    for mut new in newer {
        let Some(old) = sections.iter_mut().find(|old| old.place == new.place) else {
            sections.push(new);
            continue;
        };
        new.rows.append(&mut old.rows);
        new.rows
            .sort_by_key(|measured| order.iter().position(|row| row.name == measured.row.name));
        new.rows
            .dedup_by(|older, newer| older.row.name == newer.row.name);
        *old = new;
    }
    sections
}

/// The rows of the chart, if they were measured.
const CHARTED: [(&str, &str); 12] = [
    (
        "host/write_bw,64KiB",
        "64 KiB writes, against process_vm_writev",
    ),
    (
        "host/write_bw,64KiB,--mmap",
        "64 KiB writes between mapped files, against it",
    ),
    ("host/write_bw,4KiB", "4 KiB writes, against it"),
    ("host/write_bw,64B", "64 B writes, against it"),
    (
        "host/send_bw,64KiB",
        "64 KiB sends, against UCX's shared memory",
    ),
    ("host/send_bw,64B", "64 B sends, against UCX"),
    ("host/send_lat,64B", "64 B send latency, against UCX"),
    (
        "direct/write_bw,64KiB",
        "64 KiB writes, against stock on rxe (emulated)",
    ),
    (
        "direct/send_lat,64B",
        "64 B send latency, against stock on rxe (emulated)",
    ),
    (
        "calls/send",
        "ibv_post_send in a burst, against stock (emulated)",
    ),
    (
        "calls/empty_poll",
        "Empty ibv_poll_cq, against stock (emulated)",
    ),
    (
        "perftest/write_bw,64KiB",
        "64 KiB writes, against stock (emulated)",
    ),
];
/// The ratio at which the bars start.
const LEFT: f64 = 0.5;
const DIRECT: RGBColor = RGBColor(183, 65, 14);
const KERNEL: RGBColor = RGBColor(70, 100, 140);

/// Draws nothing if none of the chart's rows was measured.
pub fn chart(sections: &[Section], file: &Path) -> Result<()> {
    let bar = |(name, label): (&str, &'static str)| {
        let find = |section: &Section| {
            section
                .rows
                .iter()
                .find(|it| it.row.name == name)
                .map(Measured::ratio)
        };
        let (section, ratio) = sections.iter().find_map(|it| Some((it, find(it)?)))?;
        let emulated = section.place.ends_with("(emulated)");
        let label = if emulated {
            label
        } else {
            label.trim_end_matches(" (emulated)")
        };
        let on_kernel = name.starts_with("calls") || name.starts_with("perftest");
        Some((label, ratio, if on_kernel { KERNEL } else { DIRECT }))
    };
    let bars: Vec<_> = CHARTED.into_iter().filter_map(bar).collect();
    let Some(longest) = bars.iter().map(|bar| bar.1).reduce(f64::max) else {
        return Ok(());
    };

    let count = bars.len() as f64;
    let canvas = SVGBackend::new(file, (860, 80 + 28 * bars.len() as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let canvas = canvas.margin(10, 10, 10, 10);
    let canvas = canvas.titled(
        "Times as fast (the line is 1x; logarithmic)",
        ("sans-serif", 22),
    )?;
    let canvas = canvas.titled(
        "Red: the direct device. Blue: the provider on the kernel's rxe.",
        ("sans-serif", 17),
    )?;
    let axes = ((LEFT..longest.max(1.0) * 1.6).log_scale(), count..0.0);
    let mut chart = ChartBuilder::on(&canvas)
        .margin_left(400)
        .build_cartesian_2d(axes.0, axes.1)?;
    let text = |side| TextStyle::from(("sans-serif", 17)).pos(Pos::new(side, VPos::Center));
    for (index, (label, ratio, colour)) in bars.into_iter().enumerate() {
        let middle = index as f64 + 0.5;
        let corners = [(LEFT, middle - 0.35), (ratio, middle + 0.35)];
        let area = chart.plotting_area();
        area.draw(&Rectangle::new(corners, colour.filled()))?;
        area.draw(
            &(EmptyElement::at((LEFT, middle)) + Text::new(label, (-8, 0), text(HPos::Right))),
        )?;
        let figure = Text::new(format!("{ratio:.1}x"), (8, 0), text(HPos::Left));
        area.draw(&(EmptyElement::at((ratio.max(1.0), middle)) + figure))?;
    }
    chart.draw_series([PathElement::new([(1.0, 0.0), (1.0, count)], BLACK)])?;
    Ok(canvas.present()?)
}
