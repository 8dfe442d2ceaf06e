import { findCredentials, isCredentialName, removeUrlCredentials } from '../../common/redaction/credentials.ts';
import { getSettingKey, type GitSetting } from './config.ts';

const SECRET_KEY_PATTERN = /\.(?:extraheader|smtppass|key|pat|pw)$/;
const PUBLIC_KEYS = ['user.signingkey', 'trailer.*.key'];

/** Removes the credentials from the URLs in `setting`. Returns undefined if the whole setting must be omitted. */
export function redactSetting(setting: GitSetting): GitSetting | undefined {
  const key = getSettingKey(setting);
  if ((SECRET_KEY_PATTERN.test(key) || isCredentialName(setting.name)) && !PUBLIC_KEYS.includes(key)) return undefined;
  const [subsection, value] = [setting.subsection, setting.value].map((text) => text && removeUrlCredentials(text));
  return findCredentials(`${subsection} ${value}`).length > 0 ? undefined : { ...setting, subsection, value };
}
