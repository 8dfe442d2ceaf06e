import { X509Certificate } from 'node:crypto';
import t from 'tap';
import { CertificateAuthority } from '../../../../src/network/tls/certificate-authority.ts';

t.test('getSecureContext issues a new certificate after the clock is set back, and the root stays valid', async (t) => {
  const realTimeMs = Date.now();
  let mockTimeMs = realTimeMs + 400 * 864e5;
  t.capture(Date, 'now', () => mockTimeMs);
  const authority = await CertificateAuthority.create();
  const futureContext = await authority.getSecureContext('example.com');
  t.equal(await authority.getSecureContext('example.com'), futureContext);
  mockTimeMs = realTimeMs;
  t.not(await authority.getSecureContext('example.com'), futureContext);
  const { validFromDate, validToDate } = new X509Certificate(authority.certificate);
  t.ok(validFromDate < realTimeMs && realTimeMs < validToDate);
});
