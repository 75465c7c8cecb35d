// Parses /metrics, and computes rates and means between scrapes. A figure is NaN if nothing was observed.
"use strict";

class Scrape {
  // A server of several models labels each one's series. Those of `modelName` are kept, without that label.
  constructor(text, modelName) {
    this.samples = new Map();
    for (const [, series, value] of text.matchAll(/^(baton_.*) (\S+)$/gm)) {
      const [label, name] = series.match(/model_name=("(?:\\.|[^"\\])*"),?/) ?? [];
      if (label && JSON.parse(name) !== modelName) continue;
      this.samples.set(series.replace(label ?? "", "").replace(",}", "}").replace("{}", ""), Number(value));
    }
  }

  value(series) {
    return this.samples.get(series) ?? 0;
  }

  // Returns the labels and the value of each series of a metric.
  series(metric) {
    return [...this.samples]
      .filter(([series]) => series.startsWith(`${metric}{`))
      .map(([series, value]) => {
        const labels = [...series.matchAll(/(\w+)="(.*?)"/g)].map(([, name, text]) => [name, text]);
        return { series, labels: Object.fromEntries(labels), value };
      });
  }
}

// Pairs of scrapes from one run of the gateway. It uses the gateway's clock, because a response may be late.
class Interval {
  constructor(pairs) {
    this.pairs = pairs;
    this.seconds = this.increase("baton_uptime_seconds");
  }

  increase(series) {
    return this.pairs.reduce((sum, [before, after]) => sum + after.value(series) - before.value(series), 0);
  }

  rate(counter) {
    return this.increase(counter) / this.seconds;
  }

  mean(histogram, labels = "") {
    const observations = this.increase(`${histogram}_count${labels}`);
    return observations ? this.increase(`${histogram}_sum${labels}`) / observations : NaN;
  }

  // Interpolates within a bucket, as Prometheus does.
  quantile(histogram, fraction) {
    const rank = fraction * this.increase(`${histogram}_count`);
    let [lower, below] = [0, 0];
    for (const series of rank ? this.pairs[0][1].samples.keys() : []) {
      if (!series.startsWith(`${histogram}_bucket`)) continue;
      const [upper, within] = [Number(series.split('"')[1]), this.increase(series)];
      if (Number.isNaN(upper)) return lower; // the last bucket, "+Inf"
      if (within >= rank) return lower + ((upper - lower) * (rank - below)) / (within - below);
      [lower, below] = [upper, within];
    }
    return NaN;
  }
}
