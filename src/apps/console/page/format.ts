export function formatDuration(milliseconds: number): string {
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  const seconds = Math.floor(milliseconds / 1000);
  if (seconds < 60) return `${Math.floor(milliseconds / 100) / 10} s`;
  const [majorUnit, minorUnit] = seconds < 3600 ? ['min', 's'] : ['h', 'min'];
  const minorCount = seconds < 3600 ? seconds : Math.floor(seconds / 60);
  return `${Math.floor(minorCount / 60)} ${majorUnit}${minorCount % 60 > 0 ? ` ${minorCount % 60} ${minorUnit}` : ''}`;
}

/** Rounds down to whole seconds, for a duration that updates on screen. */
export const formatWholeSeconds = (milliseconds: number): string =>
  milliseconds < 1000 ? '0 s' : formatDuration(milliseconds - (milliseconds % 1000));

export function formatSize(byteCount: number): string {
  const exponent = Math.min(3, Math.floor(Math.log2(Math.max(byteCount, 1)) / 10));
  return `${Number((byteCount / 1024 ** exponent).toFixed(1))} ${['B', 'KB', 'MB', 'GB'][exponent] ?? ''}`;
}

const TIME_OPTIONS = { hour: '2-digit', minute: '2-digit', second: '2-digit', hourCycle: 'h23' } as const;
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, TIME_OPTIONS);
const DATE_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { ...TIME_OPTIONS, month: 'short', day: 'numeric' });

export function formatTimestamp(isoTime: string): string {
  const date = new Date(isoTime);
  if (Number.isNaN(date.getTime())) return isoTime;
  return (date.toDateString() === new Date().toDateString() ? TIME_FORMAT : DATE_TIME_FORMAT).format(date);
}

export const formatCount = (count: number, noun: string): string =>
  `${count.toLocaleString()} ${noun}${count === 1 ? '' : 's'}`;
