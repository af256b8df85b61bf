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
    /// How many times better the subject is.
    fn ratio(&self) -> f64 {
        let ratio = median(&self.subject) / median(&self.baseline);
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
        match self.ratio() {
            ratio if ratio >= target => format!("{target}x met"),
            ratio if ratio * noise >= target => format!("{target}x within spread"),
            _ => format!("{target}x MISSED"),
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
                "| {name:width$} | {unit:5} | {baseline:>13} | {subject:>13} | {ratio:>6} | {target:18} |\n"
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
const CHARTED: [(&str, &str); 10] = [
    ("calls/send", "ibv_post_send, in a burst"),
    ("calls/empty_poll", "ibv_poll_cq, empty"),
    ("calls/recv", "ibv_post_recv"),
    ("calls/poll,list=16", "ibv_poll_cq, per entry"),
    (
        "perftest/write_bw,64B",
        "ib_write_bw, 64 B, through the kernel",
    ),
    (
        "perftest/write_bw,64KiB",
        "ib_write_bw, 64 KiB, through the kernel",
    ),
    ("direct/write_bw,64KiB", "ib_write_bw, 64 KiB, direct path"),
    ("direct/send_bw,64KiB", "ib_send_bw, 64 KiB, direct path"),
    ("direct/send_bw,64B", "ib_send_bw, 64 B, direct path"),
    ("direct/send_lat,64B", "ib_send_lat, 64 B, direct path"),
];

/// Draws nothing for a section that has none of the chart's rows.
pub fn chart(section: &Section, file: &Path) -> Result<()> {
    let bar = |(name, label)| {
        let measured = section
            .rows
            .iter()
            .find(|measured| measured.row.name == name)?;
        Some((label, measured.ratio()))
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
        "Times as fast as stock librxe (the line is stock)",
        ("sans-serif", 22),
    )?;
    let canvas = canvas.titled(&section.place, ("sans-serif", 13))?;
    let axes = (0.0..longest.max(1.0) * 1.12, count..0.0);
    let mut chart = ChartBuilder::on(&canvas)
        .margin_left(290)
        .build_cartesian_2d(axes.0, axes.1)?;
    let text = |side| TextStyle::from(("sans-serif", 17)).pos(Pos::new(side, VPos::Center));
    for (index, (label, ratio)) in bars.into_iter().enumerate() {
        let middle = index as f64 + 0.5;
        let corners = [(0.0, middle - 0.35), (ratio, middle + 0.35)];
        let area = chart.plotting_area();
        area.draw(&Rectangle::new(corners, RGBColor(183, 65, 14).filled()))?;
        area.draw(
            &(EmptyElement::at((0.0, middle)) + Text::new(label, (-8, 0), text(HPos::Right))),
        )?;
        let figure = Text::new(format!("{ratio:.1}x"), (8, 0), text(HPos::Left));
        area.draw(&(EmptyElement::at((ratio.max(1.0), middle)) + figure))?;
    }
    chart.draw_series([PathElement::new([(1.0, 0.0), (1.0, count)], BLACK)])?;
    Ok(canvas.present()?)
}
