// Reads /metrics, and what happened between two readings. A figure is NaN where nothing did.
"use strict";

class Scrape {
  constructor(text) {
    this.seconds = performance.now() / 1000;
    const samples = [...text.matchAll(/^(baton_.*) (\S+)$/gm)];
    this.samples = new Map(samples.map(([, series, value]) => [series, Number(value)]));
  }

  value(series) {
    return this.samples.get(series) ?? 0;
  }
}

class Interval {
  constructor(before, after) {
    this.before = before;
    this.after = after;
  }

  increase(series) {
    const change = this.after.value(series) - this.before.value(series);
    return change < 0 ? NaN : change; // the gateway has restarted
  }

  rate(counter) {
    return this.increase(counter) / (this.after.seconds - this.before.seconds);
  }

  mean(histogram, labels) {
    const observations = this.increase(`${histogram}_count${labels}`);
    return observations ? this.increase(`${histogram}_sum${labels}`) / observations : NaN;
  }

  // Interpolates within a bucket, as Prometheus does.
  quantile(histogram, share) {
    const rank = share * this.increase(`${histogram}_count`);
    let [lower, below] = [0, 0];
    for (const series of rank ? this.after.samples.keys() : []) {
      if (!series.startsWith(`${histogram}_bucket`)) continue;
      const [upper, within] = [Number(series.split('"')[1]), this.increase(series)];
      if (Number.isNaN(upper)) return lower; // the last bucket, "+Inf"
      if (within >= rank) return lower + ((upper - lower) * (rank - below)) / (within - below);
      [lower, below] = [upper, within];
    }
    return NaN;
  }
}
